import copy
import html
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import compress
from compress.answers.classes import Class
from compress.answers.evaluation import Evaluation
from compress.config.data import DataSettings
from compress.core.answer import AnswerContext
from compress.data.images import fitted_pixels
from compress.exporting.runtime import OnnxModel
from compress.pipeline.folder import read_report
from compress.pipeline.recipes import load_recipe
from compress.pipeline.results import Results
from compress.reporting.diagnosis import warnings_for
from compress.reporting.page import write_page
from compress.reporting.tables import report_text
from compress.reporting.usage import describe_usage
from compress.reporting.verdict import decision_lines, headline
from tests.helpers import DETECTOR, ROOT, tiny_recipe
from tests.texts import save_bert

FILTERS = {"prune": {"pattern": "filter", "sparsity": 0.25}}
GOOD = tiny_recipe(
    FILTERS, data={"limit": 600}, pretrain={"epochs": 6}, train={"epochs": 3, "optimizer": {"name": "adam", "lr": 0.01}}
)
DROP = {"points": 0.5, "low": -0.4, "high": 1.4, "examples": 872, "kind": "measured"}
CANDIDATE = {
    "file": None,
    "metric": 80.0,
    "bytes": 9000,
    "latency_ms": 1.0,
    "drop": 0.5,
    "chosen": False,
    "meets": True,
}
SEARCH = {
    "candidates": [
        CANDIDATE | {"name": "<i>float"},
        CANDIDATE | {"name": "int8", "file": "model.onnx", "chosen": True},
    ],
    "decision": DROP | {"max_drop": 1.0},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "run"
    compress.run(GOOD, out=folder)
    return folder


@pytest.fixture
def report(run):
    """With no warning that depends on the machine: a fixed timing, and no class that clearly loses."""
    report = read_report(run)
    report["compressed"]["latency_ms"] = report["baseline"]["latency_ms"] / 2
    for each in report["classes"]:
        each.update(lost=0, gained=0)
    return report


def run_its_lines(report, folder, monkeypatch):
    monkeypatch.chdir(folder)
    noise = np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8)
    Image.fromarray(noise).save("picture.png")
    exec(report["usage"]["code"], names := {})
    return names


def test_the_first_sentence_is_stored_shown_and_printed_last(run, cli):
    report = read_report(run)
    assert "measured on 600 test examples" in report["headline"]
    assert report["drop"]["points"] == pytest.approx(
        report["baseline"]["top1"] - report["compressed"]["top1"], abs=1e-3
    )
    assert report["headline"] in html.unescape((run / "report.html").read_text()).split("<table")[0]
    assert report["headline"] in cli("--resume", run)[1].split("\n\n")[-1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "loses 0.5 points of top-1 accuracy (95% interval -0.4 to 1.4), measured on 872 test examples."),
        ({"points": -1, "low": -3, "high": 0.5}, "gains 1.0 points of top-1 accuracy (95% interval -0.5 to 3.0)"),
        ({"points": 1.2, "low": -3.3, "high": 5.1}, "loses 1.2 points of top-1 accuracy (95% interval -3.3 to 5.1)"),
        ({"points": 0.00641, "low": 0.00122, "high": 0.01377}, "0.006 points of top-1 accuracy (95% interval 0.001 to"),
        ({"kind": "estimated"}, "loses an estimated 0.5 points"),
        ({"low": None, "high": None}, "accuracy, measured on"),
    ],
)
def test_the_first_sentence_names_the_kind_of_drop(report, change, words):
    sentence = headline(report | {"drop": DROP | change})
    assert sentence.startswith("The file is 2.0× faster and 1.") and words in sentence
    assert ("without labels" in sentence) == ("kind" in change)


def test_classes_and_changed_answers_add_up_to_the_metrics(run, report):
    for side in ("baseline", "compressed"):
        right = sum(row[side] * row["examples"] for row in report["classes"])
        assert right / 600 == pytest.approx(report[side]["metric"], abs=0.01)
    changed = report["changed"]
    assert (changed["broken"] - changed["mended"]) / 6 == pytest.approx(report["drop"]["points"], abs=1e-3)
    assert all(each["baseline"] != each["compressed"] for each in changed["examples"])
    assert (run / "report.html").read_text().count('<img alt=""') == min(changed["count"], 24) > 0


def test_summary_gives_the_reports_sparsity_after_thinning(run, report, cli):
    assert report["compressed"]["sparsity"] > 0.25
    assert f"The sparsity is {report['compressed']['sparsity']:.2%}" in cli("summary", run)[1]


def test_a_released_report_is_still_shown():
    old = read_report(ROOT / "tests/fixtures/release-1/sweep/0-seed=0")
    write_page(Path("page.html"), old, [], "", {})
    assert "on the test split." in report_text(old)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_the_lines_prepare_a_picture_as_the_run_does(run, mode, monkeypatch, capsys):
    model = OnnxModel(run / "model.onnx")
    keys = {"size": [28, 28], "crop_mode": mode, "center_crop": 0.875, "interpolation": "bicubic"}
    keys |= {"mean": [0.3], "std": [0.4]}
    usage = describe_usage(
        model, torch.zeros(2, 1, 28, 28), keys | {"labels": model.metadata("labels")}, Class(AnswerContext())
    )
    given = run_its_lines({"usage": usage}, run, monkeypatch)["inputs"]["input"]
    pixels = fitted_pixels(Image.open("picture.png").convert("L"), DataSettings(channels=1, **keys))
    assert np.abs(given[0] - (pixels.numpy() / 255 - 0.3) / 0.4).max() < 0.011
    assert capsys.readouterr().out.strip() == model.metadata("labels")[model(torch.from_numpy(given)).argmax()]


def test_a_text_run_shows_its_texts_as_text_and_a_search(monkeypatch, capsys):
    bert, texts = save_bert("bert"), torch.randint(5, 11, (99, 5))
    ids = torch.cat([torch.tensor([[2, 1, 1, 1]]).expand(99, -1), texts, torch.full((99, 1), 3)], 1)
    bert.classifier.bias.data -= bert(ids).logits.mean(0).detach()  # so that it gives both answers
    bert.save_pretrained("bert")
    words, draw = ["good", "bad", "film", "the", "plot"], np.random.default_rng(0)
    rows = [f"<script>{' '.join(draw.choice(words, 5))},{['positive', 'negative'][n % 2]}" for n in range(300)]
    Path("rows.csv").write_text("\n".join(["text,label", *rows]))
    conclude, score, passes = Results.conclude, Evaluation._rows_by_batch, []
    monkeypatch.setattr(Results, "conclude", lambda *given: conclude(*given[:4], search=SEARCH))
    monkeypatch.setattr(Evaluation, "_rows_by_batch", lambda *given: passes.append(1) or score(*given))
    recipe = {
        "model": {"name": "transformers/bert", "weights": "pretrained"},
        "data": {"name": "table", "path": "rows.csv", "inputs": ["text"], "target": "label"},
        "train": {"epochs": 0},
        "schedule": {"policies": [{"prune": {"sparsity": 0.9}}]},
    }
    report = compress.run(recipe, out="run")
    page, text = Path("run/report.html").read_text(), report["changed"]["examples"][0]["input"]
    assert len(passes) == 4  # each model on the validation split, and each file on the test split
    assert "top5" not in report_text(report)
    assert any(row.startswith(text) for row in rows) and html.escape(text) in page
    assert "<script" not in page and "1. &lt;i&gt;float" in page and 'alt="By latency"' in page
    assert all(words in page for words in ("chosen on the validation split, where", "too uncertain"))
    assert page.index("Warning:") < page.index("<table")
    run_its_lines(report, "run", monkeypatch)
    assert capsys.readouterr().out.split()[-1] in ("POSITIVE", "NEGATIVE")


@pytest.mark.parametrize("task", ["regression", "segmentation", "siren", "own"])
def test_every_task_gets_lines_that_run(task, monkeypatch):
    column = "it's \\ {x}"
    Path("rows.csv").write_text(f"{column},y\n" + "".join(f"{n},{n / 2}\n" for n in range(60)))
    Path("own.py").write_text(
        "import compress\nclass Own(compress.Task):\n"
        "    def prepare(self, inputs, targets): return inputs * 2, targets\n"
        "    def loss(self, outputs, targets): return outputs.square().mean()\n"
    )
    recipe = {
        "regression": {"data": {"name": "table", "path": "rows.csv", "inputs": [column], "target": "y"}},
        "segmentation": {"data": {"name": "shapes", "limit": 8}, "export": {"batch": 2}},
        "siren": tiny_recipe(task="siren"),
        "own": tiny_recipe(task="own.py:Own"),
    }[task]
    report = compress.run({"task": task} | recipe | {"train": {"epochs": 0}}, out="run")
    assert run_its_lines(report, "run", monkeypatch)["output"].size
    assert ("picture.png" in report["usage"]["code"]) == ("classes" in report) == (task == "segmentation")
    assert report["drop"] is None and "untrained model" in report["headline"]
    assert ("The model is untrained" in str(report["warnings"])) == (task != "own")
    json.dumps(report, allow_nan=False)


@pytest.mark.parametrize(("high", "too_few"), [(0.9, False), (1.4, True), (None, False)])
def test_examples_are_too_few_where_the_interval_spans_the_bound(report, high, too_few):
    decision = DROP | {"max_drop": 1.0, "high": high, "low": high and 0.1}
    assert len(decision_lines(report | {"decision": decision})) == 1 + too_few


def test_a_good_run_stays_quiet(report):
    report["warnings"] = warnings_for(report, load_recipe(GOOD).recipe)
    report["is_poor"] = bool(report["warnings"])
    assert report["warnings"] == [] and "All " in report_text(report) and "Warning" not in report_text(report)


@pytest.mark.parametrize(
    ("policy", "overrides", "cause"),
    [
        (FILTERS, {"train.optimizer": {"name": "sgd", "lr": 5}}, "Lower train.optimizer.lr"),
        ({"prune": {"sparsity": 0.999}}, {}, "leaves too few weights"),
    ],
)
def test_a_useless_run_names_its_cause(run, no_page, policy, overrides, cause):
    recipe = tiny_recipe(policy, model={"weights": str(run / "baseline.ckpt")}, train={"epochs": 1})
    text = report_text(compress.run(recipe, overrides=overrides, out="run"))
    assert "Warning: The file is" in text and cause in text and "All " not in text


@pytest.mark.parametrize(
    ("figures", "keys", "words"),
    [
        ({"latency_ms": 1e3}, {}, "slower than the baseline"),
        ({"latency_ms": 1e3}, {"quantization": {"integer_operators": {}}}, "No operator runs in integers"),
        ({"bytes": 10**6}, {"best": [{"sparsity": 0}]}, "Nothing was pruned or quantized"),
        ({"metric": 40}, {"drop": DROP | {"low": 20}, "quantization": {}}, "Quantization is the likely cause"),
        ({}, {"drop": DROP | {"points": 3, "low": 2}, "decision": {"max_drop": 1}}, "exceeds the bound of 1"),
        ({}, {"chance": 100}, "of one class"),
    ],
)
def test_each_fault_gets_one_warning(report, figures, keys, words):
    report = copy.deepcopy(report) | keys
    report["compressed"] |= figures
    (warning,) = warnings_for(report, load_recipe(GOOD).recipe)
    assert words in warning


def test_compare_repeats_warnings(report, cli):
    Path("report.json").write_text(json.dumps(report | {"warnings": ["It is slow."]}))
    assert "It is slow." in cli("compare", ".")[2]


def test_a_detector_without_labels_is_judged_by_its_raw_outputs(monkeypatch):
    Path("own.py").write_text(DETECTOR)
    torch.save(runpy.run_path("own.py")["Detector"]().state_dict(), "own.pt")
    recipe = {"model": {"name": "own.py:Detector", "weights": "own.pt"}, "data": {"name": "own.py:data"}}
    recipe |= {"train": {"epochs": 0}, "schedule": {"policies": [{"quantize": {}}]}}
    report = compress.run(recipe, out="run")
    assert report["drop"]["kind"] == "estimated" and 99 < report["compressed"]["agreement"] < 100
    assert "The file ends after" in report["usage"]["preprocessing"]
    assert run_its_lines(report, "run", monkeypatch)["output"].shape == (1, 4, 8, 8)
