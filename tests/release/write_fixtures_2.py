"""Writes tests/fixtures/release-2. It is written for commit d824269, and runs in a checkout of that commit:

python -m tests.release.write_fixtures_2 FOLDER
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers

import compress
from compress.cli import main
from compress.config.models import BUILT_IN
from tests.helpers import tiny_recipe, train_only
from tests.release.folders import PLACEHOLDER, replace_paths
from tests.release.write_fixtures import FUNCTIONS, offered_names
from tests.texts import save_bert, write_reviews

TEXTS = ["good film", "the plot is very bad", "a very very good plot"]
TEXT_RECIPE = {
    "device": "cpu",
    "model": {"name": "transformers/bert", "weights": "pretrained"},
    "data": {"name": "table", "path": "reviews.csv", "target": "label", "batch_size": 16},
    "train": {"epochs": 2},
    "schedule": {"policies": [{"prune": {"pattern": "filter", "sparsity": 0.5}}, {"thin": {}}, {"quantize": {}}]},
}
IMAGES = ["cnn.ckpt", "fashion-mnist-sample", "--set=data.limit=128"]


def write_transformer():
    """A checkpoint that is pruned, thinned and quantized, with the logits that it gives."""
    with tempfile.TemporaryDirectory() as run:
        compress.run(TEXT_RECIPE, out=run)
        shutil.copy(Path(run, "best.ckpt"), "transformer.ckpt")
    tokens = dict(transformers.AutoTokenizer.from_pretrained("bert")(TEXTS, padding=True, return_tensors="pt"))
    with torch.no_grad():
        logits = compress.load("transformer.ckpt")(**tokens).logits
    torch.save({"texts": TEXTS, "tokens": tokens, "logits": logits}, "outputs.pt")


def write_cnn():
    recipe = tiny_recipe(model={"args": {"widths": [4, 8, 32]}}, data={"limit": 1024})
    with tempfile.TemporaryDirectory() as run:
        train_only(recipe, Path(run))
        shutil.copy(Path(run, "best.ckpt"), "cnn.ckpt")


def write_stopped_search(*arguments):
    """Ctrl-C comes after the int8 candidate, when the search begins to measure the layers."""
    with mock.patch("compress.optimizing.budget.Landscape", side_effect=KeyboardInterrupt):
        assert main(["optimize", *arguments]) == 130


def write_searches():
    sentences = [row.partition(",")[0] for row in Path("reviews.csv").read_text().splitlines()]
    Path("sentences.csv").write_text("\n".join(sentences))
    assert main(["optimize", *IMAGES, "--max-bytes=9000", "--out=finished"]) == 0
    write_stopped_search(*IMAGES, "--max-bytes=7000", "--out=stopped-labelled")
    write_stopped_search("bert", "sentences.csv", "--out=stopped-unlabelled")


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    root.mkdir(parents=True)
    names = offered_names(FUNCTIONS | {"": f"{FUNCTIONS['']} optimize"}, BUILT_IN)
    (root / "names.json").write_text(json.dumps(names, indent=0))
    torch.manual_seed(0)
    with contextlib.chdir(root):
        save_bert("bert", intermediate_size=128)
        write_reviews("reviews.csv")
        write_transformer()
        write_cnn()
        write_searches()
    for path in (*root.rglob(".lock"), *root.rglob("*.html")):
        path.unlink()
    replace_paths(root, str(root), PLACEHOLDER)
