import math
from collections import defaultdict
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import compress
from compress.config.times import Timeline
from compress.core.samples import Samples
from compress.errors import InputError
from compress.pipeline.recipes import load_recipe
from compress.scheduling.scheduler import PolicyScheduler
from compress.training.distributed.compressors import BLOCK, Qsgd, RandomK, Sign, TopK
from compress.training.distributed.hooks import Compressed
from tests.helpers import tiny_recipe

SIZES = st.sampled_from([3, 64, 1000, 70_001])


def blank(compressor, size):
    return [torch.zeros(size + -size % BLOCK) for _ in range(compressor.residual_count)]


def through(compressor, gradient, residuals, step=0):
    buffer = gradient.clone()
    compressor.decode(compressor.encode(buffer, residuals, step)[None], buffer, step)
    return buffer


@settings(max_examples=25)
@given(SIZES, st.sampled_from([0.001, 0.3]), st.sampled_from([0.0, 0.9]), st.sampled_from([None, 1.0]))
def test_dgc_and_top_k_match_the_papers_update(size, ratio, momentum, clip):
    torch.manual_seed(size)
    compressor, u, v = TopK(ratio, 0, momentum, clip), torch.zeros(size), torch.zeros(size)
    residuals = blank(compressor, size)
    for gradient in torch.randn(4, size):
        u = momentum * u + gradient * (min(1, clip / gradient.norm()) if clip else 1)
        v = v + u
        chosen = torch.zeros(size, dtype=torch.bool).index_fill(0, v.abs().topk(math.ceil(ratio * size)).indices, True)
        assert torch.allclose(through(compressor, gradient, residuals), v * chosen, atol=1e-5)
        u, v = u * ~chosen, v * ~chosen


def test_the_share_warms_up():
    assert [TopK(0.001, 8).count(64_000, step) for step in (0, 2, 4, 7, 8)] == [16_000, 4000, 1000, 256, 64]


@pytest.mark.parametrize("compressor", [TopK(0.01, 0), RandomK(0.01, 0), Sign()], ids=["topk", "randomk", "sign"])
@settings(max_examples=8)
@given(SIZES, st.sampled_from([0.0, 1.0]))
def test_sent_plus_kept_is_what_was_accumulated(compressor, size, scale):
    gradients, residuals = scale * torch.randn(5, size), blank(compressor, size)
    sent = sum(through(compressor, gradient, residuals, step) for step, gradient in enumerate(gradients))
    assert torch.allclose(sent + residuals[0][:size], gradients.sum(0), atol=1e-4)


def test_random_k_sends_k_values_unchanged():
    gradient, compressor = torch.rand(1000) + 1, RandomK(0.05, 0)
    first, second = (through(compressor, gradient, blank(compressor, 1000), step) for step in (0, 1))
    assert (
        first.count_nonzero() == 50
        and torch.equal(first[first != 0], gradient[first != 0])
        and not torch.equal(first, second)
    )


def test_sign_sends_a_bit_for_each_value_and_a_scale_for_each_row():
    gradient = torch.randn(2, 256)
    assert Sign().encode(gradient.flatten(), blank(Sign(), 512), 0).nbytes == 512 / 8 + 2 * 4
    expected = gradient.sign() * gradient.abs().mean(1, keepdim=True)
    assert torch.allclose(through(Sign(), gradient.flatten(), blank(Sign(), 512)), expected.flatten())


@pytest.mark.parametrize("levels", [4, 127])
def test_qsgd_rounds_to_a_neighbouring_level_without_bias(levels):
    gradient = torch.randn(256)
    unit, draws = (
        gradient.norm() / levels,
        torch.stack([through(Qsgd(levels, 0), gradient, [], step) for step in range(400)]),
    )
    assert torch.allclose(draws / unit, (draws / unit).round(), atol=1e-3) and (draws - gradient).abs().max() <= unit
    assert (draws.mean(0) - gradient).abs().max() < 0.12 * unit and not through(
        Qsgd(levels, 0), torch.zeros(3), []
    ).any()


@pytest.mark.parametrize(
    ("distributed", "train", "message"),
    [
        ({"compression": "dgc"}, {"optimizer": {"name": "adam"}}, "use topk"),
        ({"compression": "dgc"}, {"clip_grad_norm": 1}, "Use its `clip`"),
        ({"compression": "sign", "sync": "easgd"}, {}, "exchanges no gradients"),
        ({"compression": {"name": "fp16", "ratio": 0.1}}, {}, "ratio: has no meaning"),
        ({"sync": {"period": 2}}, {}, "period: has no meaning"),
    ],
)
def test_combinations_without_a_meaning_are_refused(distributed, train, message):
    with pytest.raises(InputError, match=message):
        load_recipe(tiny_recipe(distributed=distributed, train=train))


def test_random_k_trains_at_its_defaults():
    settings = load_recipe(tiny_recipe(distributed={"compression": "randomk"})).recipe.distributed.compression
    compressor, weights = RandomK(settings.ratio, 0, settings.feedback), torch.ones(1000)
    optimizer, residuals = torch.optim.SGD([weights], 0.05, momentum=0.9), blank(compressor, 1000)
    for step in range(400):
        weights.grad = through(compressor, weights, residuals, step)  # of half the squared norm
        optimizer.step()
    assert weights.abs().median() < 0.05


def test_dgc_spends_nothing_on_pruned_weights(monkeypatch):
    model = compress.prune(nn.Linear(16, 8, bias=False), sparsity=0.5)
    kept = (model.weight != 0).flatten()
    gradient = torch.where(kept, 1.0, 9.0)
    bucket = Mock(parameters=lambda: [model.weight], buffer=lambda: gradient, index=lambda: 0)
    monkeypatch.setattr("torch.distributed.all_gather", gather := Mock())
    scheduler = PolicyScheduler([], Samples(model), Timeline(1, 1))
    exchange = Compressed(Mock(size=1), defaultdict(float), TopK(0.25, 0, 0.9), scheduler, None)
    exchange.residuals["weight"] = [9 * ~kept.view(8, 16)] * 2  # from before the pruning
    exchange.send(bucket, 0)
    assert kept[gather.call_args.args[1][:32]].all()
