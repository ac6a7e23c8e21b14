"""Pretrained models from the hub, with the shared sentences and photographs as their batches."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from compress.core.inputs import call, tensors_in


@dataclass
class Subject:
    model: nn.Module
    calibration: list[Any]
    """Batches, which share nothing with `held_out`."""
    held_out: list[Any]
    """One input each, at its own length."""
    score: Callable[[Tensor], float]
    """Of the answers to all of `held_out`."""
    answer: Callable[[Tensor], Tensor] = lambda output: output

    @torch.no_grad()
    def answers(self, predictor: Callable[..., Any], inputs: Sequence[Any] | None = None) -> Tensor:
        return torch.cat([self.answer(tensors_in(call(predictor, each))[0]) for each in inputs or self.held_out])


def shared(name: str) -> Path:
    if not (path := Path(os.environ.get("NNCOMPRESS_SHARED", "")) / name).exists():
        raise SystemExit(f"skipped: set NNCOMPRESS_SHARED to a folder that has {name}")
    return path


def _top1(labels: Sequence[int]) -> Callable[[Tensor], float]:
    return lambda logits: 100 * float((logits.argmax(1) == torch.tensor(list(labels))).float().mean())


def _tokenized(name: str, sentences: Sequence[str], size: int) -> list[dict[str, Tensor]]:
    from transformers import AutoTokenizer

    tokenizer, sentences = AutoTokenizer.from_pretrained(name), list(sentences)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(sentences[start : start + size], **options)) for start in range(0, len(sentences), size)]


def distilbert(samples: int = 768) -> Subject:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    train, dev = (pd.read_csv(shared(f"sst2/{split}.tsv"), sep="\t", quoting=3) for split in ("train", "dev"))
    calibration = _tokenized(name, sorted(train.sentence.sample(samples, random_state=0), key=len), 32)
    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    return Subject(model, calibration, _tokenized(name, dev.sentence, 1), _top1(dev.label))


def minilm(samples: int = 768) -> Subject:
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    train, dev = (pd.read_csv(shared(f"stsb/{split}.csv")) for split in ("train", "dev"))
    calibration = _tokenized(name, sorted(train.sentence1.sample(samples, random_state=0), key=len), 32)

    def spearman(embeddings: Tensor) -> float:
        return pd.Series(torch.cosine_similarity(*embeddings.chunk(2)).numpy()).rank().corr(dev.score.rank())

    held_out = _tokenized(name, [*dev.sentence1, *dev.sentence2], 1)
    return Subject(
        AutoModel.from_pretrained(name).eval(), calibration, held_out, spearman, lambda tokens: tokens.mean(1)
    )


def _photographs(model: nn.Module, prepare: Callable[[Image.Image], Tensor], samples: int, held_out: int) -> Subject:
    rows = pd.read_csv(shared("photos/photos.csv"))[: samples + held_out]
    images = torch.empty(len(rows), 3, 224, 224)
    for image, file in zip(images, rows.file, strict=True):
        image.copy_(prepare(Image.open(shared("photos") / file).convert("RGB")))
    return Subject(
        model.eval(), list(images[:samples].split(8)), list(images[samples:].split(1)), _top1(rows.label[samples:])
    )


def vit(samples: int = 64) -> Subject:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(name := "google/vit-base-patch16-224")
    model = AutoModelForImageClassification.from_pretrained(name)
    return _photographs(model, lambda image: processor(image, return_tensors="pt").pixel_values[0], samples, 100)


def resnet50(samples: int = 192) -> Subject:
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    return _photographs(model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)), samples, 500)


SUBJECTS = {"distilbert": distilbert, "minilm": minilm, "vit": vit, "resnet50": resnet50}
