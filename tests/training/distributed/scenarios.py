"""Run by each of two workers. One start of them serves every scenario, as importing torch is what takes the time."""

import contextlib
import copy
import gc
import shutil
import sys
import traceback
from functools import cache, partial
from pathlib import Path
from typing import get_args
from unittest import mock

import torch
from torch import nn

import compress
from compress.config.distributed import SyncSettings
from compress.config.epoch_policies import FILTER_CRITERIA
from compress.config.quantization import FakeQuantizeSettings
from compress.pipeline.launch import assembled
from compress.pipeline.recipes import load_recipe
from compress.pipeline.running import Run
from compress.training import checkpoint
from compress.training.distributed.replicas import exchange_weights
from tests.helpers import (
    Killed,
    Net,
    before_each_update,
    conv,
    head,
    images,
    killed_at,
    same_state,
    small_cnn,
    tiny_recipe,
    unit,
)

CHAIN = [
    {"prune": {"pattern": "filter", "sparsity": 0.5, "criterion": "taylor"}, "start": 1},
    {"thin": {}, "start": 1},
    {"prune": {"sparsity": 0.5, "ramp": "cubic", "scope": "global"}, "start": 1, "end": 3},
    {"regularize": {}},
]
METHODS = {
    name: {"compression": name} for name in ("dgc", "topk", "randomk", "sign", "qsgd", "fp16", "bf16", "powersgd")
}
METHODS |= {name: {"sync": {"name": name, "period": "2 steps"}} for name in ("local", "easgd", "downpour")} | {
    "average": {}
}
HALF = {"tensors": {"conv2.weight": 0.5}}
FILTERS = HALF | {"group": "filter"}
BITS = {"weight_bits": 4, "activation_bits": 4}
POLICIES = {
    "bypass": [{"bypass": {"targets": "layer?.?"}}],
    "prune": [CHAIN[0]],
    "thin": CHAIN[:2],
    "regularize": [{"regularize": {}}],
    "distill": [{"distill": {"features": [{"student": "relu2"}]}}],
    "quantize": [{"quantize": {"method": "qat"}}],
    "quantize ptq": [{"quantize": {"method": "ptq"}}],
    "mask": [{"mask": HALF}],
    "mask refreshed": [{"mask": HALF | {"refresh_steps": 1}}],
    **{f"mask {name}": [{"mask": FILTERS | {"criterion": name}}] for name in FILTER_CRITERIA},
    "penalize": [{"penalize": {"tensors": {"conv2.weight": 0.02}, "zero_by": "max", "keep": True}, "end": 1}],
    "shrink": [{"mask": FILTERS, "epochs": [1]}, {"shrink": {}, "epochs": [1]}],
    **{
        f"fake_quantize {name}": [{"fake_quantize": {"method": name} | BITS}]
        for name in get_args(FakeQuantizeSettings.model_fields["method"].annotation)
    },
    "learning_rate": [{"learning_rate": {"curve": "exponential", "gamma": 0.5}}],
}
"""Each label begins with a kind of policy."""
SYNCS = ("average", "local")
SCORED_BY_DATA = {
    "taylor": {"criterion": "taylor"},
    "activation": {"criterion": "activation", "pattern": "filter"},
    "refitted weights": {"criterion": "reconstruction", "refit": True, "scope": "global"},
    "refitted filters": {"criterion": "reconstruction", "refit": True, "pattern": "filter"},
}
UNEVEN = {"limit": 99, "batch_size": 32, "crop": 2}
PLAIN = {
    "classification": tiny_recipe(*CHAIN, data=UNEVEN, train={"checkpoint_every": "1 steps"}),
    "siren": tiny_recipe(*CHAIN, task="siren", train={"checkpoint_every": "1 steps"}),
}


@cache
def both_workers():
    """One group serves all scenarios, as each keeps threads of its own busy."""
    with assembled(load_recipe(tiny_recipe()).recipe) as (_, group):
        return group


def run_of(recipe, folder):
    recipe, group = load_recipe(recipe).recipe, copy.copy(both_workers())
    group.settings = recipe.distributed
    return Run(recipe, Path(folder), group)


def trained(recipe, folder):
    """This worker's own final state, and what it has sent."""
    run = run_of(recipe, folder)
    trainer = run._fit(
        "train", run._scheduler(run.train_baseline(), run.recipe.schedule), run.recipe.train, run.student
    )
    entries = [tuple(entry) for entry in trainer.checkpointer.tracker.ranked()]
    return checkpoint.snapshot_of(trainer.model) | {"entries": entries, "traffic": trainer.traffic()}


def method(name):
    qat = {
        "quantize": {"method": "qat", "ranges": "tracked" if name in ("average", "local") else "learned"},
        "start": 2,
    }
    lesson = {"distill": {"features": [{"student": "relu"}]}}
    recipe = tiny_recipe(
        *CHAIN, lesson, qat, distributed=METHODS[name], data={"limit": 24, "batch_size": 8, "size": 12}
    )
    recipe["train"] |= {"checkpoint_every": "7 steps", "accumulate": 2}
    recipe["model"] = {"name": f"{__file__}:with_batch_norm", "weights": "start.pt"}

    def copy_what_a_kill_would_leave(step):
        if step == 8 and both_workers().rank == 0:
            shutil.copytree(f"{name}-whole", f"{name}-resumed")

    with before_each_update(copy_what_a_kill_would_leave):
        whole = trained(recipe, f"{name}-whole")
    steps = []
    with before_each_update(steps.append):
        resumed = trained(recipe, f"{name}-resumed")
    assert steps == [7, 8, 9, 10, 11]
    return whole, resumed


def policy(label, sync):
    recipe = tiny_recipe(
        *POLICIES[label],
        model={"name": "resnet20_cifar", "args": {"width": 2}} if label == "bypass" else {"weights": "lenet.pt"},
        data={"limit": 24, "batch_size": 8},
        train={"epochs": 2},
        distributed=METHODS[sync],
    )
    return trained(recipe, f"{label}-{sync}")


def with_batch_norm():
    layers = {
        "first": unit(1, 8),
        "second": conv(8, 16),
        "relu": nn.ReLU(),
        "out": head(16, 10),
        "unused": nn.Linear(1, 3),
    }
    return Net(lambda m, x: m.out(m.relu(m.second(m.first(x)))), **layers)


def one_step(name):
    """The averaged gradient of one step, beside this worker's own."""
    compression = {"name": name} | ({"ratio": 0.1, "warmup": 0} if name == "dgc" else {})
    run, results = run_of(tiny_recipe(distributed={"compression": compression}), "none"), []
    for group in (None, run.group):
        trainer = run.rehearsal(group)
        parts = next(trainer.task.steps(0, 1, 2, range(run.group.rank, 2, 2)))
        plan = trainer.step.plan(parts, lambda: None)
        trainer.step.compute_gradients(plan, [(batch.ready(trainer.task.device), share) for batch, share in parts])
        results.append(torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()]))
    return 2 * results[0], results[1], trainer.step.optimizer.param_groups[0]["momentum"]


def overflow():
    run = run_of(tiny_recipe(distributed={"compression": "dgc"}, train={"precision": "fp16"}), "none")
    step = run.rehearsal(run.group).step
    before, plan = copy.deepcopy(step.model.state_dict()), step.plan(next(step.batches(0)), lambda: None)
    parts = [(batch.ready(step.device), share) for batch, share in plan.parts]
    parts[0][0].inputs.mul_(torch.inf if run.group.rank else 1)
    step.compute_gradients(plan, parts)
    step.update_weights(plan)
    finite = all(residual.isfinite().all() for kept in step.replica.exchange.residuals.values() for residual in kept)
    return same_state(step.model.state_dict(), before), step.scaler.get_scale(), finite


def rules():
    group, results = both_workers(), []
    for keys in (
        {"name": "local"},
        {"name": "easgd", "elasticity": 0.5},
        {"name": "downpour"},
        {"name": "downpour", "averaged": False},
    ):
        weights, centre = torch.tensor([3.0 + 4 * group.rank]), torch.tensor([1.0])
        exchange_weights(SyncSettings.parse(keys), weights, centre, group)
        results.append((weights.item(), centre.item()))
    return results


def pruned_under_ddp(keys):
    """Each rank has the same model, and data of its own."""
    torch.manual_seed(0)
    model = small_cnn()
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=both_workers().tensors)
    torch.manual_seed(both_workers().rank)
    x, y = images(8) * torch.randn(3, 1, 1), torch.randint(5, (8,))
    compress.prune(wrapped, x, data=[(x, y)], loss=nn.functional.cross_entropy, sparsity=0.5, **keys)
    return model.state_dict()


def interrupted():
    with contextlib.suppress(Killed), killed_at(7):
        run_of(PLAIN["classification"] | {"distributed": {"sync": "average"}}, "to-resume").execute()


SCENARIOS = {f"plain {task}": partial(trained, PLAIN[task], task) for task in PLAIN}
SCENARIOS |= {f"method {name}": partial(method, name) for name in METHODS}
SCENARIOS |= {f"step {name}": partial(one_step, name) for name in ("dgc", "fp16", "bf16")}
SCENARIOS |= {f"policy {label} {sync}": partial(policy, label, sync) for label in POLICIES for sync in SYNCS}
SCENARIOS |= {f"prune {name}": partial(pruned_under_ddp, keys) for name, keys in SCORED_BY_DATA.items()}
SCENARIOS |= {"overflow": overflow, "rules": rules, "interrupted": interrupted}

if __name__ == "__main__":
    mock.patch("compress.pipeline.running.require_exportable").start()  # a trial export takes longer than a scenario
    gc.freeze()
    outcomes = {}
    for label, scenario in SCENARIOS.items():
        try:
            outcomes[label] = scenario()
        except Exception:
            outcomes[label] = traceback.format_exc()
    torch.save(outcomes, f"{sys.argv[1]}.pt")
