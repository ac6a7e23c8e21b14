import inspect
import json
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest

from compress.config.schedule import Schedule
from compress.distiller.schedules import load_schedule
from compress.exporting.runtime import latencies_ms
from compress.optimizing.allotment import as_schedule
from compress.optimizing.budget import Search
from compress.tasks.task import Task
from tests.cli.test_runs import recipe_file, sets
from tests.helpers import tiny_recipe


@pytest.fixture
def recipe(no_page, monkeypatch):
    monkeypatch.setattr("compress.optimizing.budget.latencies_ms", lambda files, x, _: latencies_ms(files, x, 0))
    return recipe_file(
        tiny_recipe(
            model={"args": {"widths": [8, 16, 64]}}, data={"limit": 256}, pretrain={"epochs": 3}, train={"epochs": 2}
        )
    )


@pytest.mark.parametrize(("key", "limit"), [("bytes", 9000), ("macs", 100_000)])
def test_the_exported_file_meets_the_budget_and_only_reports_see_the_test_split(key, limit, recipe, cli, monkeypatch):
    evaluate, callers = Task.evaluate, set()

    def spying(task, predict, split, *shard):
        callers.add((split, Path(inspect.currentframe().f_back.f_code.co_filename).name))
        return evaluate(task, predict, split, *shard)

    monkeypatch.setattr(Task, "evaluate", spying)
    assert cli("search", "--recipe", recipe, f"--max-{key}", limit, "--out", "found")[0] == 0
    assert 0.8 * limit < json.loads(Path("found/report.json").read_text())["compressed"][key] <= limit
    assert any(entry.prune for entry in load_schedule("found/schedule.yaml")[0].policies)
    assert {file for split, file in callers if split == "test"} == {"results.py"}


def test_an_impossible_budget_exits_with_1_and_shows_the_closest(recipe, cli):
    status, output, _ = cli("search", "--recipe", recipe, "--max-macs", 10, "--out", "found")
    assert status == 1 and "the smallest allocation" in output and not Path("found/model.onnx").exists()


def test_too_large_a_drop_exits_with_1(recipe, cli, monkeypatch):
    monkeypatch.setattr("compress.optimizing.budget._ATTEMPTS", 1)
    monkeypatch.setattr("compress.optimizing.budget._RACE_STEPS", 1)
    status, output, _ = cli("search", "--recipe", recipe, "--max-macs", 100_000, "--max-drop", -99)
    assert status == 1 and "attempt-1" in output


def test_the_time_limit_ends_the_search(recipe, cli):
    status, _, errors = cli("search", "--recipe", recipe, "--max-bytes", 9000, "--seconds", 0.001)
    assert status == 1 and "time limit" in errors


def test_it_needs_a_budget_and_a_baseline(recipe, cli):
    assert cli("search", "--recipe", recipe)[0] == 2
    assert "trained baseline" in cli("search", "--recipe", recipe, "--max-macs", 9, "--set", "pretrain=null")[2]


@pytest.mark.parametrize("winner", range(2))
def test_the_widths_that_train_best_are_the_ones_written(winner, recipe, cli, monkeypatch):
    raced = []

    def loss(experiment, baseline, schedule, steps):
        raced.append(schedule)
        return float(len(raced) - 1 != winner)

    def amounts(schedule):
        return [(entry.prune.targets, entry.prune.sparsity) for entry in schedule.policies if entry.prune]

    class Stop(BaseException):
        pass

    def train(search, allocation, epochs):
        assert amounts(Schedule.parse(as_schedule(search.landscape, allocation, None, False))) == amounts(raced[winner])
        raise Stop

    monkeypatch.setattr("compress.optimizing.budget.loss_after_training", loss)
    monkeypatch.setattr("compress.optimizing.budget.Search.train", train)
    with pytest.raises(Stop):
        cli("search", "--recipe", recipe, "--max-macs", 100_000)
    assert len({str(amounts(schedule)) for schedule in raced}) > 1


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
    assert cli(*shlex.split(output.partition("run it with: nncompress")[2]), "--dry-run")[0] == 0


@pytest.mark.parametrize(("in_float", "in_int8", "is_quantized"), [(1, 0.5, False), (9, 12, False), (9, 3, True)])
def test_a_latency_budget_gets_int8_only_where_it_is_needed_and_faster(in_float, in_int8, is_quantized):
    search = Search(None, None, "", Path(), {"latency_ms": 5}, None)
    search.landscape = Mock()
    search.measure = lambda _: {"latency_ms": in_float if search.quantize is None else in_int8}
    search._choose_quantization()
    assert (search.quantize is not None) == is_quantized


def test_a_baseline_within_the_latency_budget_is_left_as_it_is(recipe, cli):
    assert (
        cli("search", "--recipe", recipe, "--max-latency-ms", 1e6, "--set", "train.epochs=0", "--out", "found")[0] == 0
    )
    report = json.loads(Path("found/report.json").read_text())
    assert report["compressed"]["macs"] == report["baseline"]["macs"] and "quantization" not in report


def test_a_siren_keeps_float_activations_under_a_byte_budget(cli, no_page):
    settings = ["data.size=16", "model.args.width=24", "pretrain.epochs=5", "train.epochs=0"]
    assert cli("search", "--recipe", "siren", *sets(*settings), "--max-bytes", 9000, "--out", "found")[0] == 0
    assert load_schedule("found/schedule.yaml")[0].policies[-1].quantize.weights_only
