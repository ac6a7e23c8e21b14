"""A `mask` policy replaces its own zeros, and never brings back what `prune` removed."""

import copy

import pytest
import torch

import compress
from compress.core.state import state_of
from tests.helpers import mlp, same_state, train_with

PRUNE = {"prune": {"sparsity": 0.6}}
SMALL = {"tensors": {"0.weight": 0.1}}


def loop(model, *policies):
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.linspace(-1, 1, 80).view(8, 10).cos()
    schedule = {"policies": list(policies)}
    scheduler = compress.Scheduler(model, schedule, optimizer, epochs=6, steps_per_epoch=2, example=x)
    return scheduler, lambda steps: train_with(scheduler, model, optimizer, steps, x)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"group": "filter"},
        {"method": "splice"},
        {"forward_only": True},
        {"forward_only": True, "dense_copy": True, "keep": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("pruned_by", ["policy", "function", "checkpoint"])
def test_what_prune_removed_stays_removed(pruned_by, keys):
    model, policies = mlp(), [{"mask": SMALL | keys, "start": 2, "end": 4}]
    if pruned_by == "policy":
        policies.insert(0, PRUNE)
    else:
        compress.prune(model, **PRUNE["prune"])
    if pruned_by == "checkpoint":
        compress.save(model, torch.ones(2, 10), "pruned.ckpt")
        model = compress.load("pruned.ckpt", mlp())
    train = loop(model, *policies)[1]
    removed = model[0].weight == 0
    train(12)
    assert removed.sum() == 120 and not model[0].weight[removed].any()


def test_pruning_goes_on_beside_a_forward_only_mask():
    model = mlp()
    loop(model, {"prune": {"sparsity": 0.6, "ramp": "cubic"}, "end": 4}, {"mask": SMALL | {"forward_only": True}})[1](
        12
    )
    assert (model[0].weight == 0).sum() == 120


def test_a_masks_own_zeros_return_also_after_thinning_and_resuming():
    policies = [
        PRUNE,
        {"mask": {"tensors": {"0.weight": 0.9}}, "epochs": [0]},
        {"prune": {"pattern": "filter", "sparsity": 0.5}, "start": 1},
        {"thin": {}, "start": 1},
        {"mask": SMALL, "epochs": [3]},
    ]
    model, resumed = mlp(), mlp()
    scheduler, train = loop(model, *policies)
    train(4)
    before = state_of(model).masks["0.weight"].clone()
    resumed_scheduler, train_resumed = loop(resumed, *policies)
    resumed_scheduler.load_state_dict(copy.deepcopy(scheduler.state_dict()))
    resumed.load_state_dict(model.state_dict())
    train(8)
    train_resumed(8)
    after = state_of(model).masks["0.weight"]
    assert before.sum() < after.sum() < 0.7 * after.numel()
    assert same_state(resumed.state_dict(), model.state_dict())
