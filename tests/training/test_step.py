"""The step against reference values. With a loss that is linear in the weights, the gradients are the targets."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import compress
from compress.config.times import Timeline
from compress.config.training import TrainSettings
from compress.core import devices
from compress.core.samples import Batch, Samples
from compress.quantization.batched import batched
from compress.quantization.quantized import quantizers_of
from compress.scheduling.scheduler import PolicyScheduler
from compress.training.muon import Muon, orthogonalize
from compress.training.optimizers import Adam
from compress.training.step import Step
from tests.helpers import enliven, head, images, unit


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return self.weight


def descended(gradients, **settings):
    """After plain SGD with a rate of 1."""
    model, batches = Constant(), [[(Batch(torch.zeros(1), torch.tensor(each)), 1.0)] for each in gradients]
    step = Step(
        model,
        torch.dot,
        torch.optim.SGD(model.parameters(), 1.0),
        lambda first: batches[first:],
        PolicyScheduler([], Samples(model, torch.zeros(1)), Timeline(len(batches), 1)),
        TrainSettings.parse(settings),
    )
    assert len(list(step.run())) == len(gradients)
    return step


def test_the_average_forgets_quickly_at_first_and_then_at_its_decay():
    # The weights go 1, 2, 3, and the decays are 1/10, 2/11, and 0.2 in place of 3/12.
    step = descended([[-1.0, 0.0]] * 3, ema=0.2)
    with step.average.in_place():
        assert step.model.weight.tolist() == pytest.approx([0.2 * (2 / 11 * 0.9 + 9 / 11 * 2) + 0.8 * 3, 0])
    assert step.model.weight.tolist() == [3, 0]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("gradient", "applied"), [([0.3, 0.4], [0.06, 0.08]), ([0.03, 0.04], [0.03, 0.04])])
def test_clipping_scales_long_gradients_to_the_norm(gradient, applied, precision):
    step = descended([gradient], clip_grad_norm=0.1, precision=precision)
    assert (-step.model.weight).tolist() == pytest.approx(applied, rel=1e-3)


def test_each_step_takes_the_schedules_rate():
    step = descended([[-1.0, 0.0]] * 4, lr_schedule="linear")
    assert step.model.weight.tolist() == [1 + 0.75 + 0.5 + 0.25, 0]


def newton_schulz(matrix):
    """Jordan's quintic, applied to the singular values themselves."""
    u, values, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (u * values @ vh).float()


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_orthogonalization_brings_singular_values_near_one(shape):
    values = torch.linalg.svdvals(orthogonalize(100 * torch.randn(3, *shape)))
    assert values.min() > 0.65 and values.max() < 1.25


@pytest.mark.parametrize("shape", [(4, 9), (9, 4), (4, 1, 3, 3)])
def test_muon_steps_hidden_matrices_as_published_and_the_rest_as_adam(shape):
    first, hidden, last, twin = (nn.Parameter(torch.zeros(size)) for size in ((2, 2), shape, (2, 2), (2, 2)))
    muon, adam = Muon([first, hidden, last], 0.1, momentum=0.9), torch.optim.Adam([twin], 0.1, (0.9, 0.99), 1e-12)
    momentum, expected = torch.zeros(shape), torch.zeros(shape)
    for _ in range(3):
        hidden.grad = torch.randn(shape)
        first.grad = last.grad = twin.grad = torch.randn(2, 2)
        muon.step()
        adam.step()
        momentum = 0.9 * momentum + hidden.grad
        expected -= 0.1 * 0.2 * 9**0.5 * newton_schulz((hidden.grad + 0.9 * momentum).flatten(1)).view(shape)
    assert torch.allclose(hidden, expected, atol=1e-4)
    assert torch.allclose(first, twin, atol=1e-6) and torch.allclose(last, twin, atol=1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_batched_quantizers_give_the_gradients_of_single_ones(fused, monkeypatch):
    model, x = nn.Sequential(unit(3, 8), unit(8, 8), unit(8, 8), head(8)), images()
    compress.quantize(enliven(model, x), [x]).train()
    model[1][1].weight.data[:2] = torch.tensor([-0.5, 0])
    monkeypatch.setattr(devices, "has_graphs", lambda _: fused)
    quantizers, results = list(quantizers_of(model.requires_grad_())), []
    for context in (nullcontext(), batched(quantizers)):
        with context:
            assert all(each.prepared for each in quantizers) == bool(results)
            outputs = model(1.5 * x)  # beyond the calibrated ranges
            results.append([outputs, *torch.autograd.grad(outputs.square().sum(), model.parameters())])
    assert all(torch.allclose(got, want, rtol=1e-3, atol=1e-4) for got, want in zip(*results, strict=True))


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "betas": (0.8, 0.9)}, {"amsgrad": True}])
def test_the_short_way_to_adams_kernel_takes_torchs_steps(options):
    own, theirs = ([nn.Parameter(torch.ones(size)) for size in (3, 40)] for _ in range(2))
    optimizers = [kind(each, 0.1, fused=True, **options) for kind, each in ((Adam, own), (torch.optim.Adam, theirs))]
    for step in range(5):
        for one, other in zip(own, theirs, strict=True):
            one.grad = other.grad = None if step == 2 and len(one) == 3 else torch.randn(len(one))
        for optimizer in optimizers:
            optimizer.step()
    assert all(map(torch.equal, own, theirs))
