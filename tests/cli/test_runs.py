import csv
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock

import compress
from compress.config.sources import shipped
from compress.exporting.runtime import OnnxModel
from compress.reporting.page import write_page
from compress.training import checkpoint
from compress.training.metrics_log import read_metrics
from tests.data.test_data import class_folders, picture
from tests.helpers import ROOT, Killed, killed_after, same_state, tiny_recipe, train_only
from tests.texts import save_bert, write_reviews

AGP = {"prune": {"sparsity": 0.8, "ramp": "cubic", "scope": "global"}, "end": 2}


def recipe_file(recipe, name="tiny.yaml"):
    Path(name).write_text(yaml.safe_dump(recipe))
    return name


def sets(*assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "<b>=run"
    labels = ["<script>alert(1)</script>", *"bcdefghij"]
    compress.run(
        tiny_recipe(AGP, {"quantize": {}}, data={"limit": 400, "classes": labels}, pretrain={"epochs": 3}), out=folder
    )
    return folder


def test_a_run_leaves_what_the_manual_promises(run):
    report = json.loads((run / "report.json").read_text())
    assert {"format", "metric", "best", "front", "checks", "baseline", "compressed"} <= report.keys()
    assert all(
        {"metric", "bytes", "latency_ms", "params", "nonzeros", "macs"} <= report[side].keys()
        for side in ("baseline", "compressed")
    )
    assert report["compressed"]["bytes"] == (run / "model.onnx").stat().st_size and report["baseline"]["metric"] > 30
    assert report["baseline"]["macs"] == 24 * 24 * 4 * 25 + 8 * 8 * 8 * 100 + 128 * 16 + 160
    lines = read_metrics(run / "metrics.jsonl")
    assert [(line["stage"], line["epoch"]) for line in lines] == [("pretrain", n) for n in (1, 2, 3)] + [
        ("train", n) for n in (1, 2, 3, 4)
    ]
    assert all(torch.load(run / name, weights_only=True)["version"] == 3 for name in ("best.ckpt", "last.ckpt"))
    assert (
        OnnxModel(run / "model.onnx").metadata("std")
        == yaml.safe_load((run / "recipe.yaml").read_text())["data"]["std"]
    )


def test_the_page_is_self_contained_and_users_text_stays_text(run):
    page = (run / "report.html").read_text()
    assert (
        "<script" not in page
        and "&lt;script&gt;" in page
        and "<b>" not in page
        and "http" not in page.split("<h2>Recipe")[0].split("base64")[0]
    )
    assert page.count("src=") == page.count('src="data:') == 4 + page.count('<img alt=""') and "signal/noise" in page


def test_the_page_shows_no_empty_plot_and_calls_slower_slower(run):
    report = json.loads((run / "report.json").read_text())
    report["compressed"] |= {"bytes": report["baseline"]["bytes"], "latency_ms": 2 * report["baseline"]["latency_ms"]}
    write_page(Path("page.html"), report, [{"stage": "train", "epoch": 1, "sparsity": 0.0}], "", {})
    page = Path("page.html").read_text()
    assert "2.0× slower and no smaller than the baseline" in page and "<img" not in page


def test_evaluate_summary_and_export(run, cli):
    metric = json.loads((run / "report.json").read_text())["compressed"]["metric"]
    for file in ("model.onnx", "best.ckpt"):
        status, output, _ = cli("evaluate", run / file)
        assert status == 0 and float(output.split("top1")[1].split()[0]) == pytest.approx(
            metric, abs=0.01 if "onnx" in file else 1
        )
    assert "16×128" in cli("summary", run)[1] and "2,293,000" in cli("summary", "lenet5")[1]
    x, outputs = torch.randn(4, 1, 28, 28), {}
    for rank in (1, 2):
        assert cli("export", run, "--rank", rank, "-o", f"{rank}.onnx")[0] == 0
        outputs[rank] = OnnxModel(Path(f"{rank}.onnx"))(x)
    assert torch.equal(outputs[1], OnnxModel(run / "model.onnx")(x)) and not torch.equal(outputs[1], outputs[2])
    assert cli("export", run, "--rank", 9)[0] == 2


def test_sensitivity_writes_a_table_a_csv_and_a_plot(run, cli):
    for pattern, layers in (("element", 4), ("filter", 3)):
        status, output, _ = cli(
            "sensitivity", run / "baseline.ckpt", "--pattern", pattern, "--sparsities", "0,75%", "-o", pattern
        )
        rows = list(csv.DictReader(Path(pattern, "sensitivity.csv").read_text().splitlines()))
        assert (
            status == 0 and len(rows) == 2 * layers and "conv2" in output and Path(pattern, "sensitivity.png").exists()
        )
        assert len({row["top1"] for row in rows[::2]}) == 1 and min(float(row["top1"]) for row in rows[1::2]) < float(
            rows[0]["top1"]
        )


def test_compare_keeps_formulas_out_of_the_csv(run, cli):
    Path("=sum").symlink_to(run)
    assert cli("compare", run, "=sum")[0] == 0 and Path("compare.png").exists()
    assert Path("compare.csv").read_text().splitlines()[2].startswith("'=sum,")


def test_the_deployment_example_needs_no_torch(run):
    blocked = "import sys, runpy; sys.modules['torch'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0])"
    picture("photo.jpg")
    command = [sys.executable, "-c", blocked, ROOT / "examples/run_onnx.py", run / "model.onnx", "photo.jpg"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith(" ms\n")


def test_a_finished_run_is_never_overwritten_and_resumes_to_nothing(run, cli):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    before = contents()
    status, _, errors = cli("--recipe", "agp", "--out", run)
    assert status == 2 and "--resume" in errors and cli("--resume", run)[0] == 0
    assert contents() == before


def test_two_runs_cannot_share_a_folder(cli):
    with FileLock("busy/.lock"):
        status, _, errors = cli("--recipe", "agp", "--out", "busy")
    assert status == 2 and "another process" in errors


def test_a_folder_that_cannot_be_written(cli):
    Path("file").touch()
    status, _, errors = cli("--recipe", "agp", "--out", "file/run")
    assert status == 2 and "cannot write to file/run" in errors


def test_a_full_disk_loses_nothing(cli, monkeypatch, no_page):
    recipe, sync, calls = tiny_recipe(AGP, train={"checkpoint_every": 1}), os.fsync, itertools.count()

    def filling(file):
        if next(calls) > 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        status, _, errors = cli("--recipe", recipe_file(recipe), "--out", "run")
    assert (
        status == 1 and "No space left" in errors and "--resume" in errors and not list(Path("run").glob("*.partial"))
    )
    assert cli("--resume", "run")[0] == 0
    assert same_state(checkpoint.read(Path("run/last.ckpt"))["state"], train_only(recipe, Path("whole"))["state"])


def test_damaged_and_newer_checkpoints_are_refused(run, cli):
    Path("cut.ckpt").write_bytes((run / "best.ckpt").read_bytes()[:-500])
    torch.save(torch.load(run / "best.ckpt") | {"version": 99}, "new.ckpt")
    for file, message in (("cut.ckpt", "truncated"), ("new.ckpt", "Upgrade"), ("none.ckpt", "does not exist")):
        status, _, errors = cli("evaluate", file)
        assert status == 2 and message in errors


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli):
    status, output, _ = cli("--recipe", "agp", "--dry-run", "--set", "schedule.policies.0.prune.exclude=[conv1]")
    assert (
        status == 0
        and "on conv2.weight, fc1.weight, fc2.weight" in output
        and "steps 0 to 814" in output
        and "Before the schedule, the baseline is trained" in output
        and not any(Path().iterdir())
    )


LONG = tiny_recipe(AGP, train={"epochs": 40, "checkpoint_every": 7})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train_only(LONG, tmp_path_factory.mktemp("unbroken"))["state"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
@pytest.mark.long
def test_a_signal_stops_the_run_and_it_resumes_exactly(number, status, unbroken):
    command = [sys.executable, ROOT / "apps/compress.py", "--recipe", recipe_file(LONG), "--out", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and len(read_metrics(Path("run/metrics.jsonl"))) < 3:
            time.sleep(0.005)
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode == status and "Traceback" not in errors and "\r" not in errors
    assert status < 0 or checkpoint.read(Path("run/last.ckpt"))["training"]["scheduler"]["steps_done"] >= 9
    assert same_state(train_only(LONG, Path("run"))["state"], unbroken)


def test_a_sweep_trains_the_baseline_once_and_resumes(cli, no_page):
    arguments = [
        "--recipe",
        recipe_file(tiny_recipe(AGP, pretrain={"epochs": 1})),
        "--sweep",
        "schedule.policies.0.prune.sparsity=0.5,0.9",
    ]
    with pytest.raises(Killed), killed_after(3 + 12 + 5):
        cli(*arguments, "--out", "sweep")
    finished = Path("sweep/0-sparsity=0.5/report.json").stat().st_mtime_ns
    assert cli("--resume", "sweep")[0] == 0 and Path("sweep/0-sparsity=0.5/report.json").stat().st_mtime_ns == finished
    assert [
        float(row["sparsity"]) for row in csv.DictReader(Path("sweep/sweep.csv").read_text().splitlines())
    ] == pytest.approx([0.5, 0.9], abs=1e-3)
    assert {line["stage"] for line in read_metrics(Path("sweep/1-sparsity=0.9/metrics.jsonl"))} == {"train"}


SHORTENED = {
    "distilbert": ["model.name=transformers/bert", "data.path=reviews.csv"],
    "minilm": ["model.name=transformers/bert", "data.path=reviews.csv"],
    "siren": ["data.size=16", "pretrain.epochs=5", "train.epochs=10"],
    "combined": ["data.name=fashion-mnist-sample", "data.limit=256", "pretrain.epochs=1", "train.epochs=5"],
    "distill": ["data.limit=128", "teacher.train.epochs=1", "train.epochs=1"],
    "ptq": ["data.limit=128", "pretrain.epochs=1"],
    "tiny_imagenet": ["data.path=tiny", "model.name=lenet5", "data.size=16", "pretrain.epochs=1", "train.epochs=2"],
}


@pytest.mark.parametrize("name", shipped("recipes"))
@pytest.mark.long
def test_every_shipped_recipe_runs(name, cli, recwarn, no_page):
    for split in ("train", "val"):
        class_folders(f"tiny/{split}")
    if name in ("distilbert", "minilm"):
        save_bert("bert", "BertModel" if name == "minilm" else "BertForSequenceClassification")
        write_reviews("reviews.csv")
    status, output, errors = cli(
        "--recipe", name, *sets(*SHORTENED.get(name, ["data.limit=128", "pretrain.epochs=1", "train.epochs=2"]))
    )
    assert status == 0 and "checks passed" in output and not recwarn.list, errors
    assert ("student trained alone" in output) == (name == "distill")


def test_resume_notices_a_damaged_model_and_writes_a_missing_one_again(run, cli, no_page):
    model = Path(shutil.copytree(run, "copy")) / "model.onnx"
    model.write_bytes(b"cut")
    status, _, errors = cli("--resume", "copy")
    assert status == 2 and "Move it away" in errors and model.read_bytes() == b"cut"
    model.unlink()
    assert cli("--resume", "copy")[0] == 0 and model.read_bytes() == (run / "model.onnx").read_bytes()


def test_compare_takes_a_report_that_does_not_name_its_data(run, cli):
    report = json.loads((run / "report.json").read_text())
    del report["data"]
    Path("other").mkdir()
    Path("other/report.json").write_text(json.dumps(report))
    status, output, errors = cli("compare", run, "other")
    assert status == 0 and "other" in output and "different data" not in errors


def test_compare_warns_of_other_batches_and_data_and_of_a_sweeps_open_points(run, cli):
    report = json.loads((run / "report.json").read_text())
    report["latency"]["batch_size"], report["data"] = 3, "mnist"
    Path("sweep/done").mkdir(parents=True)
    Path("sweep/done/report.json").write_text(json.dumps(report))
    Path("sweep/sweep.json").write_text(json.dumps({"format": 1, "points": [{"name": "done"}, {"name": "open"}]}))
    status, _, errors = cli("compare", run, "sweep")
    assert status == 0 and "batch 3 on" in errors and "no result: sweep/open" in errors
    assert "different data: fashion-mnist-sample, mnist" in errors
    Path("sweep/sweep.json").write_text("{")
    assert "sweep.json is damaged" in cli("compare", "sweep")[2]
