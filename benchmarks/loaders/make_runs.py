"""Compress the models whose deploy/ folders the loaders are given. Most of them are pruned too."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.common import WORK, finished
from benchmarks.pretrained import shared
from compress.pipeline.scaffold import suggest_recipe

MODELS = {
    "encoder": ("sentence-transformers/all-MiniLM-L6-v2", None),
    "pruned-encoder": ("sentence-transformers/all-MiniLM-L6-v2", "stsb"),
    "classifier": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2"),
    "tagger": ("dslim/bert-base-NER", "ner"),
    "qa": ("distilbert/distilbert-base-cased-distilled-squad", "squad"),
    "images": ("google/vit-base-patch16-224", "photos/images"),
}
GENERATORS = {
    "decoder": ("HuggingFaceTB/SmolLM2-135M-Instruct", "wikitext/valid.txt", {"group_size": 64, "weight_bits": 8}),
    "speech": ("openai/whisper-tiny", "speech/unlabelled", {}),
    "text-to-text": ("google/flan-t5-small", "sst2", {"group_size": 64}),
}
_POLICIES = [
    {"prune": {"pattern": "filter", "sparsity": 0.1, "scope": "global", "criterion": "taylor"}},
    {"quantize": {"calibration_samples": 16, "rounding": "nearest"}},
]


def optimize_from_texts(model: str, folder: Path) -> None:
    """Run the command that a new user would, on a bare hub id and a text file."""
    rows = (shared("sst2") / "train.tsv").read_text(encoding="utf-8").splitlines()[1:401]
    (texts := folder.with_name("texts.txt")).write_text("\n".join(row.split("\t")[1] for row in rows), "utf-8")
    if not (folder / "report.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        command = ["optimize", model, texts, "--seconds", "60", "--out", folder]
        subprocess.run([sys.executable, "-m", "compress", *map(str, command)], check=True)


if __name__ == "__main__":
    (root := WORK / "loaders").mkdir(parents=True, exist_ok=True)
    for name, (model, data) in MODELS.items():
        if data is None:
            optimize_from_texts(model, root / name)
            continue
        recipe = suggest_recipe(str(shared(data)), None, None, model, None, None, [], keeps_head=True)
        limit = 24 if data in ("photos/images", "squad") else 200
        settings = {"data.limit": limit, "data.batch_size": 8, "train.epochs": 0, "schedule": {"policies": _POLICIES}}
        print(finished(f"loaders/{name}", recipe, settings)["headline"])
    for name, (model, data, keys) in GENERATORS.items():
        recipe = suggest_recipe(str(shared(data)), None, None, model, None, None, [], keeps_head=True)
        schedule = {"policies": [{"quantize": {"calibration_samples": 8} | keys}]}
        settings = {"data.limit": 8, "train.epochs": 0, "schedule": schedule, "export.merge_padding": name == "speech"}
        print(finished(f"loaders/{name}", recipe, settings)["headline"])
    (root / "originals.json").write_text(
        json.dumps({name: model for name, (model, *_) in (MODELS | GENERATORS).items()})
    )
