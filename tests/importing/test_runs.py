"""ONNX files in recipes, in `optimize` and in the commands that look at a model."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import compress
from compress.cli import main
from compress.errors import InputError
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from tests.importing.files import (
    NHWC,
    NHWC_WEIGHTS,
    STATEFUL,
    STATEFUL_WEIGHTS,
    Convolutional,
    encoder_file,
    exported,
    interface,
    parsed,
)

INT8 = {"train": {"epochs": 0}, "schedule": {"policies": [{"quantize": {"method": "ptq"}}]}}


def pictures(count=30):
    Path("pictures").mkdir()
    random = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8)).resize((30, 24)).save(f"pictures/{number}.png")
    return {"name": "folder", "path": "pictures"}


def experiment(model, data, **others):
    return Experiment(load_recipe({"model": {"name": str(model)}, "data": data, **others}).recipe)


def test_the_preparation_of_pictures_is_asked_for_unless_the_file_tells_it():
    data, x = pictures(), torch.zeros(1, 3, 16, 16)
    with pytest.raises(InputError, match=r"does not say how its pictures were prepared.*data\.mean and data\.std"):
        experiment(exported(Convolutional(), x), data)
    with pytest.raises(InputError, match=r"the file takes x \[1, 3, 16, 16\], but the data gives \[1, 3, 8, 8\]"):
        experiment("model.onnx", data | {"mean": 0, "std": 1, "size": 8})
    standard = {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"}
    made = experiment(exported(Convolutional(), x, metadata=standard), data)
    assert made.recipe.data.channel_order == "bgr" and made.example.max() > 200
    names = "{0: 'a', 1: 'b', 2: 'c', 3: 'd'}"
    made = experiment(exported(Convolutional(), x, metadata={"task": "classify", "stride": "1", "names": names}), data)
    assert (made.recipe.data.std, made.task.data.labels) == ([1, 1, 1], list("abcd"))


def test_a_recipe_prunes_and_distils_an_nhwc_file_against_the_file_itself(capsys):
    path = parsed(NHWC, **NHWC_WEIGHTS)
    policies = [{"prune": {"pattern": "filter", "sparsity": 0.25}}, {"thin": {}}, {"quantize": {"method": "ptq"}}]
    recipe = {"model": {"name": "model.onnx"}, "data": pictures() | {"mean": 0.5, "std": 0.5, "batch_size": 8}}
    report = compress.run(recipe | {"train": {"epochs": 1}, "schedule": {"policies": policies}}, out="run")
    assert report["answer"] == "class" and report["compressed"]["bytes"] < path.stat().st_size / 2
    assert Path("run/baseline.onnx").read_bytes() == path.read_bytes()
    assert interface("run/deploy/onnx/model.onnx") == interface(path)

    assert main(["summary", "model.onnx"]) == 0 and "4,608" in capsys.readouterr().out
    path.unlink()
    assert main(["evaluate", "run"]) == main(["evaluate", "run/model.onnx"]) == 0


@pytest.mark.parametrize("length", [None, 12])
def test_text_is_tokenized_by_the_files_beside_the_model(length):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", "[UNK]", "good", "bad", "film", "very"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    Path("hub/onnx").mkdir(parents=True)
    tokenizer.save("hub/tokenizer.json")
    config = {"model_type": "x", "architectures": ["XForSequenceClassification"], "id2label": {0: "no", 1: "yes"}}
    Path("hub/config.json").write_text(json.dumps(config))
    path = encoder_file("hub/onnx/model.onnx", length=length)
    rows = [f"{'very ' * (n % 9)}{words[2 + n % 2]} film {n},{('yes', 'no')[n % 2]}" for n in range(40)]
    Path("reviews.csv").write_text("\n".join(["text,label", *rows]))
    data = {"name": "table", "path": "reviews.csv", "target": "label"}
    report = compress.run({"model": {"name": str(path)}, "data": data, **INT8}, out="run")
    assert report["metric"] == "top1" and "labels = ['no', 'yes']" in report["usage"]["code"]
    assert interface("run/model.onnx") == interface(path) and Path("run/deploy/tokenizer.json").exists()


def test_optimize_shrinks_a_file_with_a_state_from_arrays_and_does_not_resume_with_another(capsys):
    path, random = parsed(STATEFUL, **STATEFUL_WEIGHTS), np.random.default_rng(0)
    np.savez("data.npz", audio=random.normal(size=(60, 64)), state=random.normal(size=(60, 2, 32)), rate=16000)
    report = compress.optimize(path, "data.npz", max_bytes=8000, out="run")
    assert report["baseline"]["bytes"] == path.stat().st_size > 16000 and report["latency"]["batch_size"] == 1
    assert interface("run/model.onnx") == interface(path) and "If" in [
        n.op_type for n in onnx.load("run/model.onnx").graph.node
    ]

    parsed(STATEFUL, **dict(reversed(STATEFUL_WEIGHTS.items())))  # This draws other weights.
    assert main(["optimize", "--resume", "run", "--seconds", "5"]) == 2
    assert "the model has changed since this search began" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"audio": np.ones((9, 64))}, "has the arrays audio, but the model takes audio, state, rate"),
        ({"audio": np.ones((9, 64)), "state": np.ones((9, 3, 32)), "rate": 1}, r"takes state \[2, B, 32\]"),
        ({"audio": np.ones((9, 64)), "state": np.ones((9, 2, 32)), "rate": 0.5}, "can't hold the array's values"),
        ({"audio": np.array([None, 1])}, "must hold arrays of numbers"),
    ],
)
def test_arrays_that_do_not_fit_are_explained(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        experiment(parsed(STATEFUL, **STATEFUL_WEIGHTS), {"path": "data.npz"})


def test_arrays_have_their_targets_and_are_not_prepared_again():
    x = np.random.default_rng(0).normal(size=(20, 1, 3, 16, 16))
    np.savez("data.npz", x, target=np.arange(20, dtype=np.int32) % 4)
    made = experiment(exported(Convolutional(), torch.zeros(1, 3, 16, 16)), {"path": "data.npz"})
    assert made.task.metric == "top1" and float(made.example[0, 0, 0, 0]) in x.astype(np.float32)
    np.savez("data.npz", x=x, target=np.arange(19))
    with pytest.raises(InputError, match="x has 20, target has 19"):
        experiment("model.onnx", {"path": "data.npz"})
