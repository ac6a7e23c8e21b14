import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import compress
from compress.config.schedule import PolicySpec
from compress.core.modules import relative_error
from compress.training import checkpoint
from compress.training.metrics_log import read_metrics
from tests.cli.test_runs import recipe_file
from tests.helpers import ROOT, same_state, tiny_recipe, train_only
from tests.training.distributed import scenarios

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("workers")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    torch.save(scenarios.with_batch_norm().state_dict(), folder / "start.pt")
    torch.save(compress.models.build("lenet5", widths=[4, 8, 16]).state_dict(), folder / "lenet.pt")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": "2",
            "PYTHONPATH": str(ROOT),
        }
    workers = [
        subprocess.Popen(
            [sys.executable, scenarios.__file__, rank], cwd=folder, env=os.environ | shared | {"RANK": rank}
        )
        for rank in "01"
    ]
    assert [worker.wait() for worker in workers] == [0, 0]
    return folder


load = functools.cache(torch.load)


def outcomes(folder, label):
    both = [load(folder / f"{rank}.pt")[label] for rank in "01"]
    for outcome in both:
        assert not isinstance(outcome, str), outcome
    return both


def close(first, second):
    return all(torch.allclose(first[name], second[name], atol=2e-5) for name in first)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_a_hung_worker_ends_the_job_and_the_run_resumes(request):
    recipe = tiny_recipe(train={"epochs": 40, "checkpoint_every": 1}, distributed={"compression": "dgc", "timeout": 20})
    command = [sys.executable, ROOT / "apps/compress.py", "--workers", "2"]
    with subprocess.Popen(
        [*command, "--recipe", recipe_file(recipe), "--out", "run"], stderr=subprocess.PIPE, text=True
    ) as job:
        while job.poll() is None and len(read_metrics(Path("run/metrics.jsonl"))) < 3:
            time.sleep(0.005)
        os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[1]), signal.SIGSTOP)
        request.getfixturevalue("folder")  # the other tests' workers run while this job waits for its timeout
        errors = job.communicate()[1]
    assert job.returncode == 1 and "did not answer" in errors and "Traceback" not in errors
    assert checkpoint.read(Path("run/last.ckpt"))["training"]["scheduler"]["steps_done"] >= 6
    Path("run/recipe.yaml").write_text(Path("run/recipe.yaml").read_text().replace("timeout: 20", "timeout: 300"))
    resumed = subprocess.run([*command, "--resume", "run"], capture_output=True, text=True)
    assert resumed.returncode == 0 and resumed.stdout.count("2 workers") == 1 and "Warning" not in resumed.stderr, (
        resumed.stderr
    )
    assert json.loads(Path("run/report.json").read_text())["training"]["steps"] == 120


@pytest.mark.parametrize("task", scenarios.PLAIN)
def test_two_processes_equal_one_with_the_whole_batch(task, folder):
    alone, together = train_only(scenarios.PLAIN[task], Path("run")), outcomes(folder, f"plain {task}")[0]
    assert close(together["state"], alone["state"])
    expected = [entry["metric"] for entry in alone["training"]["tracker"]["entries"]]
    assert [entry[2] for entry in together["entries"]] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("name", scenarios.METHODS)
def test_all_workers_end_with_one_model_and_resume_exactly(name, folder):
    (whole, resumed), (other, _) = outcomes(folder, f"method {name}")
    assert same_state(whole["state"], other["state"]) and same_state(whole["masks"]["masks"], other["masks"]["masks"])
    assert same_state(resumed["state"], whole["state"]) and resumed["entries"] == whole["entries"]
    assert whole["state"]["second.weight"].shape[:2] == (8, 4) and whole["structure"]["quantization"]
    plain = outcomes(folder, "method average")[0][0]["traffic"]["bytes_sent"]
    assert name == "average" or 0 < whole["traffic"]["bytes_sent"] < plain


def test_the_scenarios_cover_every_kind_of_policy():
    kinds = PolicySpec.model_fields.keys() - {"start", "end", "every", "epochs"}
    assert {label.split()[0] for label in scenarios.POLICIES} == kinds


@pytest.mark.parametrize("sync", scenarios.SYNCS)
@pytest.mark.parametrize("label", scenarios.POLICIES)
def test_every_policy_leaves_the_workers_with_one_model(label, sync, folder):
    first, second = outcomes(folder, f"policy {label} {sync}")
    assert same_state(first["masks"]["masks"], second["masks"]["masks"])
    assert same_state(first["state"], second["state"]) and first["entries"] == second["entries"]
    assert first["traffic"]["steps"] == 6


@pytest.mark.parametrize("name", scenarios.SCORED_BY_DATA)
def test_prune_gives_every_rank_of_a_ddp_model_the_same_weights(name, folder):
    first, second = outcomes(folder, f"prune {name}")
    assert same_state(first, second) and (first["1.0.weight"] == 0).float().mean() > 0.3


def test_hooks_give_what_a_plain_reference_does(folder):
    for name, tolerance in (("fp16", 2e-3), ("bf16", 2e-2)):
        (first, mean, momentum), (second, _, _) = outcomes(folder, f"step {name}")
        assert 0 < relative_error([mean], [(first + second) / 2]) < tolerance and momentum == 0.9
    (first, mean, momentum), (second, _, _) = outcomes(folder, "step dgc")
    sent = [own * (own.abs() >= own.abs().topk(-(-len(own) // 10)).values[-1]) for own in (first, second)]
    assert torch.allclose(mean, sum(sent) / 2, atol=1e-6) and momentum == 0


def test_sync_rules_match_their_formulas(folder):
    # The workers hold 3 and 7, and the centre 1.
    assert outcomes(folder, "rules") == [[(5, 1), (2.5, 3), (5, 5), (9, 9)], [(5, 1), (5.5, 3), (5, 5), (9, 9)]]


def test_an_overflow_on_one_worker_makes_all_skip_and_enters_no_residual(folder):
    assert outcomes(folder, "overflow") == [(True, 2**15, True)] * 2


def test_one_process_resumes_what_two_began(folder):
    outcomes(folder, "interrupted")
    recipe = scenarios.PLAIN["classification"]
    assert len(checkpoint.read(folder / "to-resume/last.ckpt")["training"]["workers"]) == 2
    assert close(train_only(recipe, folder / "to-resume")["state"], train_only(recipe, Path("whole"))["state"])


def test_the_documented_command_joins_two_machines():
    [line] = [line for line in (ROOT / "docs/distributed.md").read_text().splitlines() if line.startswith("torchrun")]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        here = {"HOST": "127.0.0.1", "29500": str(probe.getsockname()[1]), "4": "1"}
    here["recipe.yaml"] = str(recipe_file(tiny_recipe(train={"epochs": 1})))
    torchrun, words = [sys.executable, "-m", "torch.distributed.run"], [*line.split()[1:], "--out", "run"]
    nodes = [subprocess.Popen([*torchrun, *((here | {"N": rank}).get(word, word) for word in words)]) for rank in "01"]
    assert [node.wait() for node in nodes] == [0, 0]
    assert json.loads(Path("run/report.json").read_text())["training"]["workers"] == 2
