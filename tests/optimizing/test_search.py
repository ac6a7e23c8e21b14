import json
import shlex
from pathlib import Path

import pytest

from compress.data.dataset import Data
from compress.distiller.schedules import load_schedule
from compress.exporting.latency import latencies_ms
from compress.optimizing import search
from tests.cli.test_runs import recipe_file, sets
from tests.helpers import tiny_recipe


@pytest.fixture
def recipe(no_page, monkeypatch):
    monkeypatch.setattr("compress.optimizing.judging.latencies_ms", lambda files, x, *_: latencies_ms(files, x, 0))
    return recipe_file(
        tiny_recipe(
            model={"args": {"widths": [8, 16, 64]}}, data={"limit": 256}, pretrain={"epochs": 3}, train={"epochs": 2}
        )
    )


@pytest.mark.parametrize(("key", "limit"), [("bytes", 9000), ("macs", 100_000)])
@pytest.mark.long
def test_the_exported_file_meets_the_budget_and_only_reports_see_the_test_split(key, limit, recipe, cli, monkeypatch):
    load, conclude, events = Data.load, search.conclude, []
    monkeypatch.setattr(Data, "load", lambda data, split, *more: events.append(split) or load(data, split, *more))
    monkeypatch.setattr(search, "conclude", lambda *given: events.append("decided") or conclude(*given))
    assert cli("search", "--recipe", recipe, f"--max-{key}", limit, "--out", "found")[0] == 0
    report = json.loads(Path("found/report.json").read_text())
    assert 0.8 * limit < report["compressed"][key] <= limit and report["name"] == "found"
    assert any(entry.prune for entry in load_schedule("found/schedule.yaml")[0].policies)
    assert events.index("test") > events.index("decided")


def test_an_impossible_budget_exits_with_1_and_shows_the_closest(recipe, cli):
    status, output, _ = cli("search", "--recipe", recipe, "--max-macs", 10, "--out", "found")
    assert status == 1 and "the smallest allocation" in output and not Path("found/model.onnx").exists()
    assert Path("found/candidates/2/model.onnx").exists()


@pytest.mark.long
def test_too_large_a_drop_exits_with_1(recipe, cli):
    status, output, _ = cli("search", "--recipe", recipe, "--max-macs", 100_000, "--max-drop", -99)
    assert status == 1 and "MACs, 2 epochs" in output


def test_nothing_is_trained_where_nothing_is_pruned(recipe, cli):
    status, output, _ = cli("search", "--recipe", recipe, "--max-bytes", 1e6, "--max-drop", -99)
    assert status == 1 and "int8" in output and "epoch" not in output


def test_the_time_limit_ends_the_search(recipe, cli):
    status, output, errors = cli("search", "--recipe", recipe, "--max-bytes", 9000, "--seconds", 0.001)
    assert status == 1 and "time limit" in output and "int8" not in errors


def test_it_needs_a_budget_and_a_baseline(recipe, cli):
    assert cli("search", "--recipe", recipe)[0] == 2
    assert "trained baseline" in cli("search", "--recipe", recipe, "--max-macs", 9, "--set", "pretrain=null")[2]


@pytest.mark.long
def test_a_second_search_reuses_the_baseline_and_overwrites_nothing(recipe, cli):
    assert cli("search", "--recipe", recipe, "--max-macs", 10, "--out", "found")[0] == 1
    trained = Path("found/baseline/baseline.ckpt").stat().st_mtime_ns
    again = ["search", "--recipe", recipe, "--max-macs", 200_000, "--out", "found", "--set", "train.epochs=0"]
    assert "another recipe" in cli(*again, "--set", "seed=9")[2]
    Path("found/schedule.yaml").write_text("mine")
    assert cli(*again)[0] == 2 and Path("found/schedule.yaml").read_text() == "mine"
    Path("found/schedule.yaml").unlink()
    status, output, _ = cli(*again)
    assert status == 0 and Path("found/baseline/baseline.ckpt").stat().st_mtime_ns == trained
    assert cli(*shlex.split(output.partition("run it with: nncompress")[2].splitlines()[0]), "--dry-run")[0] == 0


def test_a_baseline_within_the_latency_budget_is_left_as_it_is(recipe, cli):
    assert cli("search", "--recipe", recipe, "--max-latency-ms", 1e6, "--out", "found")[0] == 0
    report = json.loads(Path("found/report.json").read_text())
    assert report["compressed"]["macs"] == report["baseline"]["macs"] and "quantization" not in report
    assert cli("--recipe", "found/recipe.yaml", "--set", "schedule=found/schedule.yaml", "--dry-run")[0] == 0


@pytest.mark.long
def test_a_siren_keeps_float_activations_under_a_byte_budget(cli, no_page):
    settings = ["data.size=16", "model.args.width=24", "pretrain.epochs=5", "train.epochs=0"]
    assert cli("search", "--recipe", "siren", *sets(*settings), "--max-bytes", 9000, "--out", "found")[0] == 0
    assert load_schedule("found/schedule.yaml")[0].policies[-1].quantize.weights_only
