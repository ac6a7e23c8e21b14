import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import compress
from compress.exporting.runtime import OnnxModel
from compress.models.catalog import expected_inputs
from compress.pipeline.experiment import Experiment
from compress.pipeline.launch import resume
from compress.pipeline.recipes import load_recipe
from tests.helpers import ROOT
from tests.texts import WORDS, save_bert, write_reviews

RECIPE = {
    "model": {"name": "transformers/bert", "weights": "pretrained"},
    "data": {"name": "table", "path": "reviews.csv", "target": "label"},
}


@pytest.mark.long
def test_a_text_run_works_without_the_model_that_it_began_with(cli, no_page):
    save_bert("bert"), write_reviews("reviews.csv")
    report = compress.run(RECIPE | {"train": {"epochs": 1}, "schedule": "transformer"}, out="run")
    assert report["compressed"]["params"] < report["baseline"]["params"] and report["latency"]["batch_size"] == 1
    Path("run/report.json").unlink()
    assert resume(Path("run"))["compressed"]["loss"] == report["compressed"]["loss"]
    shutil.rmtree("bert")
    Path("alone").mkdir()
    shutil.copy("run/best.ckpt", "alone")
    assert cli("export", "alone")[0] == 0
    batch = transformers.AutoTokenizer.from_pretrained("alone")(["good film"], return_tensors="pt")
    logits = compress.load("alone")(**batch).logits
    assert torch.allclose(OnnxModel(Path("alone/best.onnx"))(**batch)["logits"], logits, atol=0.1)
    command = [sys.executable, ROOT / "examples/run_onnx.py", "run/model.onnx", "good film"]
    assert subprocess.check_output(command, text=True).startswith(["POSITIVE", "NEGATIVE"][logits.argmax()])
    for arguments in (
        "evaluate alone",
        "evaluate run/model.onnx",
        "summary alone",
        "sensitivity alone --sparsities 0.5",
    ):
        status, _, errors = cli(*arguments.split())
        assert status == 0, errors


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BertForMaskedLM"])
def test_init_pretrains_only_a_new_head(kind, cli):
    save_bert("bert", kind), write_reviews("data/train.csv")
    status, _, errors = cli("init", "--model", "transformers/bert", "--data", "data", "-o", "project")
    recipe = yaml.safe_load(Path("project/recipe.yaml").read_text())
    assert status == 0 and "Inputs: sentence. Target: label." in errors
    assert ("pretrain" in recipe) == (kind == "BertForMaskedLM") and recipe["model"]["name"] == "transformers/../bert"
    assert load_recipe("project/recipe.yaml").recipe.model.name == f"transformers/{Path('bert').resolve()}"


def test_a_new_regression_head_gives_the_targets_units():
    saved = save_bert("bert", "BertModel", initializer_range=0.02)
    Path("reviews.csv").write_text("sentence,label\n" + "good film,1000.5\nbad film,1010\n" * 10)
    experiment = Experiment(load_recipe(RECIPE | {"task": "regression"}).recipe)
    model = experiment.initial.model
    assert torch.equal(model.bert.pooler.dense.weight, saved.pooler.dense.weight) and not experiment.has_baseline
    assert experiment.evaluate(model, "test")["rmse"] < 10


def test_a_teacher_must_share_the_vocabulary():
    save_bert("bert"), save_bert("other", words=WORDS[::-1]), write_reviews("reviews.csv")
    with pytest.raises(compress.InputError, match="another vocabulary"):
        compress.run(RECIPE | {"schedule": {"policies": [{"distill": {"teacher": "transformers/other"}}]}})


def test_a_models_own_code_runs_only_with_trust(cli, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").resolve()))
    monkeypatch.setattr(sys, "path", list(sys.path))
    save_bert("bert", "BertModel")
    Path("bert/own.py").write_text(
        "import pathlib, transformers\npathlib.Path('ran').touch()\n"
        "class OwnConfig(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Own(transformers.BertModel):\n    config_class = OwnConfig\n"
    )
    own = {"model_type": "own", "architectures": ["Own"]}
    own["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.Own"}
    Path("bert/config.json").write_text(json.dumps(json.loads(Path("bert/config.json").read_text()) | own))
    status, _, errors = cli("summary", "transformers/bert")
    assert status == 2 and "--trust-code" in errors and not Path("ran").exists()
    assert cli("summary", "transformers/bert", "--trust-code")[0] == 0 and Path("ran").exists()


def test_a_vision_model_brings_its_processor():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained("vit")
    steps = {"size": {"shortest_edge": 40}, "crop_size": 32, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    transformers.BitImageProcessor(**steps).save_pretrained("vit")
    found = expected_inputs("transformers/vit", True)
    assert (found["size"], found["center_crop"], found["interpolation"]) == ([32, 32], 0.8, "bicubic")
    assert found["mean"] + found["std"] == pytest.approx([0.1, 0.2, 0.3, 0.5, 0.5, 0.5], abs=1e-5)
