"""A search's folder: whose files it may touch, how it resumes, and what it says when time is short."""

import json
import shlex
import signal
from pathlib import Path

import pytest
import torch

import compress
from compress.core.modules import relative_error
from compress.exporting.runtime import OnnxModel
from tests.helpers import tiny_recipe, train_only
from tests.optimizing.machines import redundant
from tests.texts import save_bert

SAMPLE = ["fashion-mnist-sample", "--set", "data.limit=128"]


@pytest.fixture
def trained(by_size):
    train_only(tiny_recipe(data={"limit": 256}, train={"epochs": 3}), Path("trained"))
    return "trained"


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    "name", ["search.json", "baseline/weights.pt", "candidates/1/best.ckpt", "schedule.yaml", "report.html"]
)
def test_a_file_of_the_users_is_never_replaced_or_deleted(name):
    (path := Path("fast", name)).parent.mkdir(parents=True)
    path.write_text('{"format": 1}')
    with pytest.raises(compress.InputError, match=r"nncompress did not write it.*`out`"):
        compress.optimize(redundant(), [torch.randn(50, 64)], answer="class", out="fast")
    assert [each for each in Path("fast").rglob("*") if each.is_file()] == [path]
    assert path.read_text() == '{"format": 1}'


def test_a_tokenizer_of_the_users_is_refused_before_any_work(cli):
    save_bert("bert")
    Path("texts.txt").write_text("".join(f"good {'bad ' * number}\n" for number in range(20)))
    Path("fast").mkdir()
    Path("fast/tokenizer.json").write_text("mine")
    status, _, errors = cli("optimize", "bert", "texts.txt", "--out", "fast")
    assert status == 2 and "tokenizer.json would be overwritten" in errors and "Exporting" not in errors
    assert Path("fast/tokenizer.json").read_text() == "mine"


def test_too_short_a_time_is_named_as_the_cause_and_the_printed_command_goes_on(trained, cli):
    status, output, errors = cli("optimize", trained, *SAMPLE, "--max-drop", 9, "--seconds", 0.01, "-o", "my #1")
    assert status == 0 and "[0 s left] Exporting the float model. Best so far: none." in errors
    [warning] = [each for each in read("my #1/report.json")["warnings"] if "time limit" in each]
    assert "before it had a better file than float" in warning and warning in output and "larger drop" not in output
    command = shlex.split(warning.partition("s more: ")[2])
    assert command[:4] == ["nncompress", "optimize", "--resume", "my #1"]

    status, _, errors = cli(*command[1:-1], 600)
    report = read("my #1/report.json")
    assert status == 0 and "Exporting the float" not in errors and "Best so far: 'quick int8', measured" in errors
    assert report["compressed"]["bytes"] == Path("my #1/model.onnx").stat().st_size < report["baseline"]["bytes"] / 2
    assert not any("time limit" in each for each in report["warnings"] + report["notes"])
    assert cli("export", "my #1", "--rank", 1, "--out", "first.onnx")[0] == 0

    Path("my #1/schedule.yaml").write_text("policies: []")
    status, _, errors = cli(*command[1:])
    assert status == 2 and "has been edited" in errors and Path("my #1/schedule.yaml").read_text() == "policies: []"


def test_the_schedule_makes_the_same_file_again(trained, cli):
    assert cli("optimize", trained, *SAMPLE, "--speedup", 8, "--batch", 3, "--threads", 2, "-o", "fast")[0] == 0
    report = read("fast/report.json")
    assert "pruned" in next(each["name"] for each in report["candidates"] if each["chosen"])
    assert (report["latency"]["batch_size"], report["latency"]["threads"]) == (3, 2)
    assert cli("--recipe", "fast/recipe.yaml", "--set", "schedule=fast/schedule.yaml", "--out", "again")[0] == 0
    images = torch.randn(16, 1, 28, 28)
    found, again = (OnnxModel(Path(folder, "model.onnx"))(images) for folder in ("fast", "again"))
    assert (
        relative_error([found], [again]) < 0.01
        and read("again/report.json")["layers"][0]["shape"] == report["layers"][0]["shape"]
    )


def test_a_search_that_trains_installs_no_signal_handler(by_size, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a signal handler was installed"))
    data, training = [torch.randn(200, 64)], {"train.epochs": 7}
    report = compress.optimize(redundant(), data, speedup=12, answer="class", out="fast", overrides=training)
    assert "7 epochs" in report["candidates"][-1]["name"]


def test_a_target_that_cannot_be_timed_keeps_int8_and_says_so(by_size, monkeypatch):
    monkeypatch.setattr("compress.optimizing.judging.Judge.latencies_ms", lambda _, *paths: [1.0, 2.0][: len(paths)])
    data, target = [torch.randn(99, 64)], {"export.target": "tensorrt"}
    report = compress.optimize(redundant(), data, max_drop=5, answer="class", out="fast", overrides=target)
    assert report["quantization"]["target"] == "tensorrt"
    assert any("can't run the tensorrt target" in note for note in report["notes"])


def test_an_openvino_file_is_timed_in_openvino(no_page, monkeypatch):
    openvino, compiled = pytest.importorskip("openvino"), []
    compile_model = openvino.Core.compile_model
    monkeypatch.setattr(
        openvino.Core, "compile_model", lambda *given: compiled.append(given[3]) or compile_model(*given)
    )
    data, target = [torch.randn(99, 64)], {"export.target": "openvino"}
    report = compress.optimize(redundant(), data, speedup=0.1, answer="class", threads=2, out="fast", overrides=target)
    assert report["latency"]["runtime"] == "OpenVINO" and {each["INFERENCE_NUM_THREADS"] for each in compiled} == {2}


def test_resuming_tries_a_failed_trial_again(trained, cli, monkeypatch):
    def out_of_memory(*_, **__):
        raise RuntimeError("can't allocate memory")

    with monkeypatch.context() as patch:
        patch.setattr("compress.optimizing.building.Builder.rounded", out_of_memory)
        assert "can't allocate memory" in cli("optimize", trained, *SAMPLE, "--set", "train.epochs=0", "-o", "run")[1]
    status, output, _ = cli("optimize", "--resume", "run", "--seconds", 60)
    assert status == 0 and "can't allocate memory" not in output
    assert "quick int8" in [each["name"] for each in read("run/report.json")["candidates"]]
