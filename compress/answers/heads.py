"""The kind of answer that a model declares, through its transformers head or its timm attributes."""

from collections.abc import Mapping
from typing import Any

from torch import nn

_KIND_OF_HEAD = {
    "ForTokenClassification": "tags",
    "ForMaskedLM": "tags",
    "ForQuestionAnswering": "span",
    "ForQuestionAnsweringSimple": "span",
    "ForCausalLM": "next_token",
    "LMHeadModel": "next_token",
    "ForCTC": "transcript",
    "ForSemanticSegmentation": "mask",
    "ForImageSuperResolution": "image",
    "ForDepthEstimation": "values",
    "ForObjectDetection": "boxes",
    "ForMultipleChoice": "class",
    "WithProjection": "embedding",
    "Model": "embedding",
}
"""Maps the suffix of a transformers class name to a kind. The first match counts."""
_GENERATING_HEADS = ("ForConditionalGeneration", "ForSpeechSeq2Seq", "ForSeq2SeqLM", "MarianMTModel")
_IMAGENET_CLASSES = (1000, 1001, 11221, 11821, 21841, 21843)


def kind_of_architecture(architecture: str, config: Mapping[str, Any]) -> str | None:
    """Read the kind from the name of a transformers class, and for a classifier also from its config."""
    if config.get("is_encoder_decoder") and architecture.endswith(_GENERATING_HEADS):
        return "transcript"
    for ending, kind in _KIND_OF_HEAD.items():
        if architecture.endswith(ending):
            return kind
    if "Classification" not in architecture:
        return None
    if config.get("problem_type") == "multi_label_classification":
        return "labels"
    if len(config.get("id2label") or "ab") == 1:
        return "score" if "Sequence" in architecture else "values"
    return "values" if config.get("problem_type") == "regression" else "class"


def kind_of_model(model: Any) -> str | None:
    """Return the kind that a module's class implies. A user-defined head may mean anything, so it gives None."""
    libraries = {each.__module__.partition(".")[0]: each.__name__ for each in reversed(type(model).__mro__)}
    if "transformers" in libraries and hasattr(model, "config"):
        named = next(each.__name__ for each in type(model).__mro__ if each.__module__.startswith("transformers"))
        name = type(model).__name__ if named == "PreTrainedModel" else named
        if named != "PreTrainedModel" or "For" in name:
            return kind_of_architecture(name, model.config.to_dict())
    if "timm" in libraries and getattr(model, "num_classes", None) == 0:
        return "embedding"
    if libraries.keys() & {"timm", "torchvision"}:
        linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
        return "class" if linear and linear[-1].out_features in _IMAGENET_CLASSES else None
    return None


def image_encoder_output(model: Any, names: list[str]) -> str | None:
    """Return "pooler_output" if that output is an image encoder's embedding, as in DINOv2, and otherwise None.

    A BERT-style pooler, which ViT has too, doesn't count. It is a dense layer with a tanh that was trained for another
    purpose or not at all.
    """
    is_bert_style = hasattr(getattr(model, "pooler", None), "dense")
    takes_images = getattr(model, "main_input_name", "pixel_values") == "pixel_values"
    return "pooler_output" if "pooler_output" in names and takes_images and not is_bert_style else None
