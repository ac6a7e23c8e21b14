import functools
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from compress.exporting.latency import latency_table
from compress.pipeline.usage_check import check_usage

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The tests run two at a time, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CI"] = "true"  # turns off OpenVINO's telemetry
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _without_repeated_work():
    """torch builds its tables of operators anew for each export, and the collector rescans all that is imported."""
    from torch.export import decomp_utils, exported_program
    from torch.onnx._internal._lazy_import import onnxscript_apis
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        composite_operators = functools.cache(decomp_utils._collect_all_valid_cia_ops)
        for module in (decomp_utils, exported_program):
            patch.setattr(module, "_collect_all_valid_cia_ops", composite_operators)
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        patch.setattr(onnxscript_apis, "get_torchlib_ops", functools.cache(onnxscript_apis.get_torchlib_ops))
        gc.freeze()
        yield


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNCOMPRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


@pytest.fixture(autouse=True)
def _strict_usage_check(monkeypatch):
    """A run only warns if its usage code gives another answer. In a test, that is a failure."""

    def check_or_raise(*arguments):
        check = check_usage(*arguments)
        assert check.passed, check.detail
        return check

    monkeypatch.setattr("compress.pipeline.results.check_usage", check_or_raise)


@pytest.fixture
def shared():
    folder = os.environ.get("NNCOMPRESS_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("NNCOMPRESS_SHARED does not name the folder of shared data")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives (exit status, stdout, stderr)."""
    from compress.cli import main

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_page(monkeypatch):
    """Spares a test the time that report.html's plots take, and all but the fewest timings of its files."""
    monkeypatch.setattr("compress.pipeline.latency.latency_table", functools.partial(latency_table, seconds=0))
    monkeypatch.setattr("compress.pipeline.results.write_page", lambda *_: None)
