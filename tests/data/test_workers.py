import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from compress.training import checkpoint
from compress.training.metrics_log import read_metrics
from tests.cli.test_own_code import own_recipe
from tests.cli.test_runs import recipe_file
from tests.data.test_data import data, everything


def test_a_factorys_file_reaches_spawned_workers(monkeypatch):
    own_recipe()
    spawning = partial(DataLoader, multiprocessing_context=multiprocessing.get_context("spawn"))
    expected = everything(data(name="mine.py:Points"))
    dataset = data(name="mine.py:Points")
    dataset.splits["train"].source.workers = 1
    monkeypatch.setattr("compress.data.sources.DataLoader", spawning)
    assert everything(dataset)[0].equal(expected[0])


@pytest.mark.skipif(sys.platform == "win32", reason="has no process groups")
@pytest.mark.long
def test_sigterm_to_the_whole_group_still_saves():
    recipe = own_recipe(train={"epochs": 1000, "log_every": "1 steps", "checkpoint_every": "1000 s"})
    recipe["data"] |= {"workers": 2, "batch_size": 2}
    command = [sys.executable, "-m", "compress", "--recipe", recipe_file(recipe), "--out", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
        while job.poll() is None and len(read_metrics(Path("run/metrics.jsonl"))) < 3:
            time.sleep(0.005)
        os.killpg(job.pid, signal.SIGTERM)
        errors = job.communicate(timeout=60)[1]
    assert job.returncode == 130 and "Traceback" not in errors, errors
    assert checkpoint.read(Path("run/last.ckpt"))["training"]["scheduler"]["steps_done"] >= 3


def test_python_exits_with_a_loader_still_open():
    own_recipe()
    opened = "data(name='mine.py:Points', workers=1).load('train', [([0], None)] * 9, 0)"
    code = f"from tests.data.test_data import data; batches = {opened}; next(batches)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60).stderr == b""
