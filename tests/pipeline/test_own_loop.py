import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import compress
from compress.config.sources import shipped
from compress.core.layers import layer_weights
from compress.core.state import is_quantized
from compress.distiller.schedules import load_schedule
from tests.helpers import difference, images, mlp, parameter_count, small_cnn, train_with

FILTERS = {"prune": {"pattern": "filter", "sparsity": 0.5}}


def loop(model, schedule, x, steps=6, **keys):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    source = schedule if isinstance(schedule, str) else {"policies": schedule}
    scheduler = compress.Scheduler(
        model, source, optimizer, epochs=steps, steps_per_epoch=1, example=x, data=[x], **keys
    )
    return scheduler, lambda count: train_with(scheduler, model, optimizer, count, x)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"quantize": {"method": "qat"}, "start": 3}, "never began. Train for at least 3 steps"),
        ({"prune": {"sparsity": 0.9, "ramp": "cubic"}, "end": 5}, "fell short"),
        ({"quantize": {"method": "qat"}, "start": 1}, None),
        ({"quantize": {"method": "ptq"}}, None),
    ],
)
def test_stopping_early_names_what_is_left_undone(policy, words, caplog):
    scheduler, train = loop(mlp(), [policy], torch.randn(8, 10))
    train(2)
    scheduler.finish()
    assert words in caplog.text if words else "stopped" not in caplog.text


@pytest.mark.parametrize("last", [{"quantize": {"method": "qat"}, "start": 4}, {"quantize": {"method": "ptq"}}])
@pytest.mark.parametrize("start", [0, 2])
def test_an_averaged_model_follows_thinning_and_quantization(start, last):
    averaged = AveragedModel(model := small_cnn(), use_buffers=True)
    _, train = loop(model, [FILTERS, {"thin": {}, "start": start}, last], x := images(16), averaged=averaged)
    for _ in range(6):
        train(1)
        averaged.update_parameters(model)
    assert is_quantized(averaged.module) and parameter_count(averaged) == parameter_count(model)
    assert difference(averaged.eval(), model.eval(), x) < 0.3


def test_an_averaged_model_that_was_not_passed_is_named(caplog):
    averaged = AveragedModel(model := small_cnn())
    loop(model, [FILTERS, {"thin": {}}], images())
    assert "averaged=" in caplog.text and parameter_count(averaged) > parameter_count(model)


ZEROS = {"agp": (0.915, 0.925), "combined": (0.69, 0.73), "magnitude": (0.35, 0.55)}
"""The share of the remaining weights that a schedule leaves at zero. 0.8 deviations cover 46% of uniform weights."""


def first_width(model):
    return len(next(iter(layer_weights(model).values())))


@pytest.mark.parametrize("name", shipped("schedules"))
@pytest.mark.parametrize(("build", "shape"), [(mlp, [10]), (small_cnn, [3, 8, 8])])
def test_the_shipped_schedules_fit_other_models(name, build, shape):
    policies, before = load_schedule(name)[0].policies, parameter_count(model := build())
    width = first_width(model)
    loop(model, name, torch.randn(16, *shape), steps=8)[1](8)
    assert is_quantized(model) == any(each.quantize for each in policies)
    assert (parameter_count(model) < before) == any(each.thin for each in policies)
    weights = torch.cat([weight.flatten() for weight in layer_weights(model).values()])
    lowest, highest = ZEROS.get(name, (0, 0.03))  # Quantizing rounds a few weights to zero.
    assert lowest <= (weights == 0).float().mean() <= highest
    for each in policies:
        if each.prune and each.prune.removes_channels:
            assert first_width(model) == width - round(each.prune.sparsity * width)
