"""The second release's transformer checkpoint and searches open and continue, through public commands alone."""

import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers

import compress
from tests.helpers import ROOT, parameter_count
from tests.release.folders import PLACEHOLDER, replace_paths

FIXTURES = ROOT / "tests/fixtures/release-2"
EXPECTED = torch.load(FIXTURES / "outputs.pt")


@pytest.fixture
def project(no_page):
    """The working folder holds all that the release wrote, as if it had been written there."""
    shutil.copytree(FIXTURES, Path.cwd(), dirs_exist_ok=True)
    replace_paths(Path.cwd(), PLACEHOLDER, Path.cwd().as_posix())


def read_json(path):
    return json.loads(Path(path).read_text())


def first_output(path, inputs):
    session = onnxruntime.InferenceSession(path)
    feed = {port.name: inputs[port.name].numpy() for port in session.get_inputs()}
    return torch.from_numpy(session.run(None, feed)[0])


def is_close(actual, expected):
    # A last bit may flip a rounding, which moves these small logits by up to 3%.
    return (actual - expected).abs().max() < 0.05 * expected.abs().max()


def test_a_transformers_checkpoint_gives_the_releases_logits_and_exports_with_its_tokenizer(cli):
    Path("alone").mkdir()
    shutil.copy(FIXTURES / "transformer.ckpt", "alone/best.ckpt")
    model = compress.load("alone")
    assert model.bert.encoder.layer[0].intermediate.dense.weight.shape == (64, 16)
    assert is_close(model(**EXPECTED["tokens"]).logits, EXPECTED["logits"])
    status, _, errors = cli("export", "alone")
    assert status == 0, errors
    tokens = transformers.AutoTokenizer.from_pretrained("alone")(EXPECTED["texts"], padding=True, return_tensors="pt")
    assert torch.equal(tokens["input_ids"], EXPECTED["tokens"]["input_ids"])
    assert is_close(first_output("alone/best.onnx", tokens), EXPECTED["logits"])


def test_a_finished_search_is_shown_and_loaded_and_stays_as_it_is(project, cli):
    stored, file = read_json("finished/report.json"), Path("finished/model.onnx").read_bytes()
    exact, in_megabytes = f"{stored['compressed']['bytes']:,}", f"{stored['compressed']['bytes'] / 1e6:.3g}"
    for *command, size in (["optimize", "--resume", in_megabytes], ["--resume", in_megabytes], ["compare", exact]):
        status, output, errors = cli(*command, "finished")
        assert status == 0 and size in output, errors
    assert read_json("finished/report.json") == stored and Path("finished/model.onnx").read_bytes() == file
    model, images = compress.load("finished"), torch.randn(4, 1, 28, 28)
    assert parameter_count(model) >= stored["compressed"]["params"]
    assert is_close(first_output("finished/model.onnx", {"input": images}), model(images))


def resumed_report(folder, cli, *arguments):
    """Resumes a search, and checks that it goes on from the two files that it had made."""
    made = {
        each["file"]: Path(folder, each["file"]).read_bytes()
        for each in read_json(folder / "search.json")["candidates"]
    }
    status, _, errors = cli("optimize", "--resume", folder, *arguments)
    assert status == 0, errors
    report = read_json(folder / "report.json")
    assert [each["file"] for each in report["candidates"][:2]] == list(made)
    assert all(Path(folder, file).read_bytes() == content for file, content in made.items())
    assert report["checks"] and all(check["passed"] for check in report["checks"])
    return report


def test_a_stopped_search_with_labels_goes_on_to_meet_its_limit(project, cli):
    folder = Path("stopped-labelled")
    assert read_json(folder / "search.json")["recipe"]["train"]["cuda_graph"] == "auto"
    report = resumed_report(folder, cli)
    assert (folder / "model.onnx").stat().st_size <= 7000 < report["candidates"][1]["bytes"]
    assert report["metric"] == "top1" and report["decision"]["kind"] == "measured"
    assert report["baseline"]["metric"] == read_json("finished/report.json")["baseline"]["metric"]


def test_a_stopped_search_without_labels_ends_within_its_bound(project, cli):
    report = resumed_report(Path("stopped-unlabelled"), cli, "--seconds", 5)
    assert report["decision"]["kind"] == "estimated" and report["decision"]["points"] <= 1
    assert first_output("stopped-unlabelled/model.onnx", EXPECTED["tokens"]).shape == EXPECTED["logits"].shape
