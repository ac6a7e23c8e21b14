"""Small, randomly initialized models of many families, each with a function that draws a batch of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import compress
from compress.config.exporting import ExportSettings
from compress.core.inputs import call
from compress.core.modules import predict, relative_error
from compress.exporting.runtime import OnnxModel, operator_counts
from compress.exporting.writer import exportable

VOCABULARY = 64
FILE_ERROR = 0.04
"""How far a file may be from its model. Flipped roundings of activations have been measured to give up to 0.03."""


@dataclass
class Family:
    build: Callable[[], nn.Module]
    inputs: Callable[[int, int], Any]
    """From a batch size and a number of tokens, which only text has."""
    filters_boxes: bool = False


def tokens(count: int, length: int) -> dict[str, Tensor]:
    lengths = torch.linspace(length, length // 2, count).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(3, VOCABULARY, (count, length)).where(mask == 1, 1), "attention_mask": mask}


def pixels(side: int, name: str | None = "pixel_values") -> Callable[[int, int], Any]:
    def draw(count: int, _: int) -> Any:
        return {name: torch.rand(count, 3, side, side)} if name else torch.rand(count, 3, side, side)

    return draw


def from_config(model: str, config: str, **sizes: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        # Larger weights than the usual 0.02, behind which attention would hardly show in the output.
        return getattr(transformers, model)(getattr(transformers, f"{config}Config")(initializer_range=0.15, **sizes))

    return build


def detr() -> nn.Module:
    import transformers

    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "out_features": ["stage2"]}
    layers = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _DETR_SIZES.items()}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(**sizes), d_model=32, num_queries=5, **layers
    )
    return transformers.DetrForObjectDetection(config)


def whisper_encoder() -> nn.Module:
    sizes = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_attention_heads": 4}
    return from_config(
        "WhisperModel", "Whisper", d_model=32, num_mel_bins=8, max_source_positions=10, **sizes
    )().encoder


class YoloLike(nn.Module):
    """Two scales, decoded by slice assignment and filtered image by image."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU(inplace=True)
            )

        self.backbone = nn.Sequential(block(3, 16, 2), block(16, 32, 2))
        self.neck = nn.Sequential(block(32, 32, 2), block(32, 32, 1))
        self.fine, self.coarse = (_Decoder(nn.Sequential(block(32, 16, 1), nn.Conv2d(16, 6, 1)), s) for s in (4, 8))

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.backbone(images)
        candidates = torch.cat([self.fine(features), self.coarse(self.neck(features))], 1)
        found = []
        for boxes in candidates:
            boxes = boxes[boxes[:, 4] > 0.3]
            corners = torchvision.ops.box_convert(boxes[:, :4], "cxcywh", "xyxy")
            found.append(boxes[torchvision.ops.nms(corners, boxes[:, 4], 0.5)])
        return found


class _Decoder(nn.Module):
    def __init__(self, head: nn.Module, stride: int) -> None:
        super().__init__()
        self.head, self.stride = head, stride

    def forward(self, features: Tensor) -> Tensor:
        y = self.head(features).permute(0, 2, 3, 1).sigmoid()
        y[..., 0] += torch.arange(y.shape[2], device=y.device)
        y[..., 1] += torch.arange(y.shape[1], device=y.device)[:, None]
        y[..., 2:4] = (2 * y[..., 2:4]) ** 2
        y[..., :4].mul_(self.stride)
        return y.flatten(1, 2)


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
        self.tower, self.score = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten()), nn.Linear(32, 1)

    def forward(self, left: Tensor, right: Tensor) -> dict[str, Tensor]:
        first, second = self.tower(left), self.tower(right)
        return {"score": self.score((first - second).abs()), "distance": torch.pairwise_distance(first, second)}


_DETR_SIZES = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _BLOCKS | {"intermediate_size": 64, "vocab_size": VOCABULARY, "max_position_embeddings": 40}
_PATCHES = _BLOCKS | {"image_size": 32, "patch_size": 8}
_SWIN = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
_SEGFORMER = {
    "num_encoder_blocks": 2,
    "depths": [1, 1],
    "hidden_sizes": [8, 16],
    "num_attention_heads": [2, 2],
    "sr_ratios": [2, 1],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "mlp_ratios": [4, 4],
    "decoder_hidden_size": 16,
}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
_DISTILBERT = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "vocab_size": VOCABULARY}
_UNTRAINED = {"weights_backbone": None, "num_classes": 3}

FAMILIES = {
    "BERT": Family(from_config("BertForSequenceClassification", "Bert", **_TEXT), tokens),
    "DistilBERT": Family(from_config("DistilBertForSequenceClassification", "DistilBert", **_DISTILBERT), tokens),
    "RoBERTa": Family(from_config("RobertaForTokenClassification", "Roberta", **_TEXT), tokens),
    "GPT-2": Family(from_config("GPT2LMHeadModel", "GPT2", n_positions=40, **_GPT2), tokens),
    "Llama": Family(from_config("LlamaForCausalLM", "Llama", num_key_value_heads=2, **_TEXT), tokens),
    "ViT": Family(from_config("ViTForImageClassification", "ViT", intermediate_size=64, **_PATCHES), pixels(32)),
    "DINOv2": Family(from_config("Dinov2Model", "Dinov2", **_PATCHES), pixels(32)),
    "Swin": Family(from_config("SwinForImageClassification", "Swin", **_SWIN), pixels(32)),
    "SegFormer": Family(from_config("SegformerForSemanticSegmentation", "Segformer", **_SEGFORMER), pixels(32)),
    "Whisper's encoder": Family(whisper_encoder, lambda count, _: {"input_features": torch.randn(count, 8, 20)}),
    "DETR": Family(detr, pixels(32)),
    "SSDlite": Family(
        lambda: torchvision.models.get_model("ssdlite320_mobilenet_v3_large", **_UNTRAINED), pixels(320, None), True
    ),
    "LR-ASPP": Family(
        lambda: torchvision.models.get_model("lraspp_mobilenet_v3_large", **_UNTRAINED), pixels(64, None)
    ),
    "YOLO-like": Family(YoloLike, pixels(32, None), True),
    "siamese": Family(Siamese, lambda count, _: (torch.rand(count, 3, 16, 16), torch.rand(count, 3, 16, 16))),
}


def check_family(family: Family, folder: Path) -> dict[str, float]:
    """Takes a model through every step, asserts that each went right, and returns the figures.

    Errors are shares of the largest output, at another batch size and length than the example's.
    """
    torch.manual_seed(0)
    model, example, other = family.build().eval(), family.inputs(2, 12), family.inputs(3, 7)
    _enliven(model, family.inputs(4, 12))
    size, returned = sum(parameter.numel() for parameter in model.parameters()), type(call(model, other))

    def outputs(model: nn.Module) -> list[Tensor]:
        """Before any filtering of boxes, which turns a last bit into another list."""
        return predict(exportable(model, example, ExportSettings()) if family.filters_boxes else model, other)

    masked = outputs(compress.prune(model, example, pattern="filter", sparsity=0.5))
    figures = {"thinned": relative_error(outputs(compress.thin(model, example)), masked)}
    figures["removed"] = 1 - sum(parameter.numel() for parameter in model.parameters()) / size
    quantized = outputs(compress.quantize(model, [(family.inputs(4, 12),) for _ in range(2)]))
    assert type(call(model, other)) is returned
    compress.save(model, example, folder / "model.ckpt")
    figures["loaded"] = relative_error(outputs(compress.load(folder / "model.ckpt", family.build())), quantized)
    path = compress.export(model, example, folder / "model.onnx")
    figures["int8"], figures["file"] = (
        relative_error(each, quantized) for each in (masked, OnnxModel(path).outputs(other))
    )
    figures["integer operators"] = sum(operator_counts(path)["integer"].values())
    assert figures["removed"] > 0.2 and figures["thinned"] < 1e-4 and figures["loaded"] == 0, figures
    assert figures["integer operators"] > 0 and figures["file"] < FILE_ERROR, figures
    return figures


@torch.no_grad()
def _enliven(model: nn.Module, inputs: Any) -> None:
    """With the statistics that batch norms start from, the signal dies with depth, and wrong wiring would pass."""
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.train().momentum = 1.0
        norm.bias.uniform_(-0.5, 0.5)
    call(model, inputs)
    model.eval()
