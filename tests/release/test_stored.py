"""What the release stored opens, gives the same outputs, and continues as it would have."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import compress
from compress.core.modules import relative_error
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures/release-1"
EXPECTED = torch.load(FIXTURES / "outputs.pt")
INPUTS = EXPECTED.pop("inputs")
FLOAT_RUNS = ("literal", "heads", "epochs")


def error_of(checkpoint, expected):
    return relative_error([compress.load(checkpoint, trust_code=True)(INPUTS)], [expected])


@pytest.mark.parametrize("moment", ["last", "finished"])
@pytest.mark.parametrize("run", EXPECTED)
def test_a_checkpoint_gives_the_releases_outputs(run, moment):
    # On another CPU, a last bit may flip a rounding.
    assert error_of(FIXTURES / run / f"{moment}.ckpt", EXPECTED[run][moment]) < (1e-5 if run in FLOAT_RUNS else 0.02)


@pytest.mark.parametrize("run", EXPECTED)
def test_a_killed_run_ends_where_the_release_would_have(run, cli, no_page):
    status, _, errors = cli("--resume", shutil.copytree(FIXTURES / run, Path("run")))
    assert status == 0 and "Resuming train at epoch 2.3333" in errors
    assert error_of("run/best.ckpt", EXPECTED[run]["finished"]) < (1e-3 if run in FLOAT_RUNS else 0.05)


def test_the_fixtures_hold_what_they_are_named_for():
    literal, heads, qat = (torch.load(FIXTURES / run / "last.ckpt") for run in ("literal", "heads", "qat"))
    assert list(literal["structure"]["patches"]["eval"].values()) == [["shape", [None, 64]]]
    assert heads["structure"]["shapes"]["block.self_attn.in_proj_weight"] == [24, 16]
    assert qat["structure"]["quantization"] and not qat["training"]["progress"]["finished"]


def test_a_sweep_keeps_its_finished_point_and_runs_the_other(cli, no_page):
    folder = shutil.copytree(FIXTURES / "sweep", Path("sweep"))
    stored = json.loads((folder / "0-seed=0/report.json").read_text())["compressed"]
    assert cli("--resume", folder)[0] == 0
    first, second = csv.DictReader((folder / "sweep.csv").read_text().splitlines())
    assert float(first["latency_ms"]) == stored["latency_ms"] and int(second["nonzeros"]) == stored["nonzeros"]
    assert cli("compare", folder)[0] == 0
