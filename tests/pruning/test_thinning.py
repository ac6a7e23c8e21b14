import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import compress
from compress.graph.rewritten import Rewritten
from compress.pruning import thinning
from compress.pruning.trial import unsafe_layers
from tests.helpers import (
    Net,
    check_thinning,
    conv,
    difference,
    enliven,
    head,
    images,
    same_state,
    small_cnn,
    train_with,
    unit,
    zeros,
)


def plan_of(model, example, **keys):
    schedule = {"policies": [{"prune": {"pattern": "filter", "sparsity": 0.5} | keys}]}
    return " ".join(
        str(compress.Scheduler(copy.deepcopy(model), schedule, epochs=1, steps_per_epoch=1, example=example)).split()
    )


def test_the_comparison_notices_shuffled_filters():
    model = enliven(compress.models.build("resnet20_cifar"), images(size=16))
    shuffled = copy.deepcopy(model)
    shuffled.conv1.weight.data = shuffled.conv1.weight.data.roll(1, 0)
    assert difference(shuffled, model, images(size=16)) > 0.01


def test_a_masked_channel_says_nothing_through_bias_shift_or_sigmoid():
    model = nn.Sequential(conv(3, 8), nn.BatchNorm2d(8), nn.Sigmoid(), conv(8, 4))
    thinned = check_thinning(model, images())
    assert (thinned[0].out_channels, thinned[1].num_features, thinned[3].in_channels) == (4, 4, 4)
    assert Rewritten.of(thinned) is None


def test_naming_one_branch_of_a_residual_prunes_all_and_the_plan_says_so():
    model = Net(lambda m, x: m.out((y := m.a(x)) + m.b(y)), a=unit(3, 8), b=unit(8, 8), out=head(8))
    assert "lose the same channels: a.0, b.0" in plan_of(model, images(), targets="b")
    thinned = check_thinning(model, images(), targets="b")
    assert thinned.a[0].out_channels == thinned.b[0].out_channels == 4


def test_excluding_one_branch_pins_the_other():
    model = Net(lambda m, x: m.out(m.c((y := m.a(x)) + m.b(y))), a=unit(3, 8), b=unit(8, 8), c=unit(8, 8), out=head(8))
    assert "pinned: b.0: it is coupled to a.0, which is excluded" in plan_of(model, images(), exclude="a")


def test_concatenation_offsets_come_from_the_old_widths():
    model = Net(
        lambda m, x: m.c(m.bn(torch.cat([m.a(x), x, m.b(x)], 1))),
        a=conv(3, 6),
        b=conv(3, 10),
        bn=nn.BatchNorm2d(19),
        c=conv(19, 4),
    )
    assert check_thinning(model, images()).c.in_channels == 3 + 3 + 5


@pytest.mark.parametrize("multiplier", [1, 2])
def test_depthwise_and_gate_shrink_together(multiplier):
    wide = 8 * multiplier
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(wide, 4, 1), nn.ReLU(), conv(4, wide, 1), nn.Sigmoid())
    model = Net(
        lambda m, x: m.out((y := m.dw(m.a(x))) * m.gate(y).expand_as(y)),
        a=unit(3, 8),
        dw=unit(8, wide, groups=8),
        gate=gate,
        out=head(wide),
    )
    thinned = check_thinning(model, images())
    assert (thinned.dw[0].groups, thinned.dw[0].out_channels, thinned.gate[3].out_channels) == (4, wide // 2, wide // 2)


def test_a_conv_with_one_channel_is_not_depthwise():
    thinned = check_thinning(nn.Sequential(unit(3, 1), unit(1, 8), head(8)), images())
    assert (thinned[1][0].in_channels, thinned[1][0].out_channels, thinned[1][0].groups) == (1, 4, 1)


def test_every_group_loses_its_own_weakest_filters():
    model = nn.Sequential(unit(3, 8), conv(8, 8, groups=2), nn.ReLU(), head(8))
    strengths = torch.tensor([0.1, 0.4, 0.2, 0.3, 8, 5, 6, 7])
    model[1].weight.data = model[1].weight.data.sign() * strengths.view(-1, 1, 1, 1)
    thinned = check_thinning(model, images())
    assert thinned[1].weight.abs().amax((1, 2, 3)).tolist() == strengths[[1, 3, 4, 7]].tolist()


@pytest.mark.parametrize(
    "flatten",
    [
        lambda y: y.flatten(1),
        lambda y: y.view(y.size(0), -1),
        lambda y: y.view(-1, 8 * 64),
        lambda y: torch.reshape(y, (y.shape[0], 512)),
        lambda y: y.permute(0, 2, 3, 1).reshape(-1, 512),
    ],
)
def test_a_channel_takes_its_columns_through_a_flatten(flatten):
    model = Net(lambda m, x, flatten=flatten: m.fc(flatten(m.a(x))), a=unit(3, 8), fc=nn.Linear(512, 5))
    assert check_thinning(model, images()).fc.in_features == 256


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.qkv, self.proj = fused, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        batch, tokens, width = x.shape
        if self.fused:
            q, k, v = self.qkv(x).reshape(batch, tokens, 3, 4, width // 4).permute(2, 0, 3, 1, 4).unbind(0)
            y = F.scaled_dot_product_attention(q, k, v)
        else:
            q, k, v = (part.view(batch, tokens, 4, -1).transpose(1, 2) for part in self.qkv(x).split(width, dim=2))
            y = (q @ k.transpose(-2, -1) * q.size(-1) ** -0.5).softmax(-1) @ v
        return self.proj(y.transpose(1, 2).reshape(batch, tokens, width))


@pytest.mark.parametrize("fused", [True, False])
def test_whole_heads_go_and_the_normed_width_is_pinned(fused):
    model = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), Attention(fused), nn.LayerNorm(16), nn.Linear(16, 3))
    assert "pinned: 0: 1 (LayerNorm) averages over these channels" in plan_of(model, torch.randn(2, 5, 6))
    thinned = check_thinning(model, torch.randn(2, 5, 6))
    assert (thinned[2].qkv.weight.shape, thinned[2].proj.weight.shape) == ((24, 16), (16, 8))


@pytest.mark.parametrize("norm_first", [True, False])
def test_torchs_transformer_loses_heads_and_mlp_units(norm_first):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True, norm_first=norm_first)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(16, 3))
    thinned = check_thinning(model, torch.randn(2, 5, 16))[0].layers[1]
    assert (thinned.self_attn.num_heads, thinned.linear1.out_features) == (2, 16)


def test_group_norm_pins_its_channels():
    model = nn.Sequential(conv(3, 8), nn.GroupNorm(2, 8), unit(8, 8), head(8))
    assert check_thinning(model, images())[0].out_channels == 8


def test_a_shared_module_couples_its_uses():
    model = Net(lambda m, x: m.out(m.shared(m.shared(m.a(x)))), a=unit(3, 8), shared=unit(8, 8), out=head(8))
    assert check_thinning(model, images()).shared[0].weight.shape[:2] == (4, 4)


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))
    model[3].weight = model[1].weight
    thinned = check_thinning(model, torch.randn(3, 4))
    assert thinned[3].weight is thinned[1].weight


def test_a_siren_thins():
    model = compress.models.build("siren", width=16, depth=3, frequencies=2)
    assert [layer.out_features for layer in check_thinning(model, torch.rand(9, 2)).layers] == [8, 8, 8]


def test_a_head_that_only_runs_in_training_is_thinned_too():
    def forward(m, x):
        y = m.a(x)
        return (m.out(y), m.aux(y)) if m.training else m.out(y)

    thinned = check_thinning(Net(forward, a=unit(3, 8), out=head(8), aux=head(8)), images())
    assert thinned.train()(images())[1].shape == (4, 5)


def test_rewritten_code_still_follows_the_mode():
    model = Net(lambda m, x: m.fc(F.dropout(m.a(x).view(-1, 512), 0.5, m.training)), a=conv(3, 8), fc=nn.Linear(512, 5))
    thinned, x = check_thinning(model, images()), images()
    assert torch.equal(thinned(x), thinned(x))
    assert not torch.equal(thinned.train()(x), thinned(x))


class Moody(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_an_untraceable_module_is_named_and_pruned_around():
    model = nn.Sequential(unit(3, 8), Moody(), unit(8, 8), head(8))
    plan = plan_of(model, images())
    assert "1 (Moody) can't be traced (test_thinning.py, line" in plan
    thinned = check_thinning(model, images())
    assert (thinned[0][0].out_channels, thinned[2][0].out_channels) == (8, 4)


def test_what_an_untraceable_top_module_calls_is_thinned():
    model = Net(lambda m, x: m.a(x) if x.sum() > 0 else m.a(-x), a=small_cnn())
    assert check_thinning(model, images()).a[0][0].out_channels == 4


def test_an_untraceable_top_module_says_what_still_works():
    model = Net(lambda m, x: F.conv2d(x if x.sum() > 0 else -x, m.a.weight), a=conv(3, 8))
    with pytest.raises(compress.InputError, match=r"Net.forward \(test_thinning.py, line \d+.*need no graph"):
        compress.prune(model, images(), pattern="filter", sparsity=0.5)
    assert sum(zeros(compress.prune(model, sparsity=0.5)).values()) > 0


def test_branches_on_shapes_are_traced():
    def forward(m, x):
        assert x.dim() == 4 and len(x.shape) == 4
        return m.a(x if x.shape[1] == 3 else x.repeat(1, 3, 1, 1))

    assert check_thinning(Net(forward, a=small_cnn()), images()).a[0][0].out_channels == 4


def test_the_trial_pins_what_the_rules_cannot_see():
    model = Net(lambda m, x: m.out(m.b((y := m.a(x)) / y.shape[1])), a=unit(3, 8), b=unit(8, 8), out=head(8))
    assert "pinned: a.0: in a trial, the thinned model differs" in plan_of(model, images())
    assert check_thinning(model, images()).b[0].out_channels == 4


def test_a_failed_check_leaves_the_model_as_it_was(monkeypatch):
    model = enliven(small_cnn(), images())
    before = copy.deepcopy(model)
    monkeypatch.setattr(thinning, "dead_channels", lambda _, coupling, *__: torch.arange(coupling.count).numpy() == 2)
    with pytest.raises(compress.CheckError, match="undone"):
        compress.thin(model, images())
    assert same_state(model.state_dict(), before.state_dict()) and Rewritten.of(model) is None


def test_filters_zeroed_by_hand_go_only_when_they_are_silent():
    model = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 4))
    model[0].weight.data[:3] = 0
    model[0].bias.data[:3] = torch.tensor([0, 0, 1])
    assert compress.thin(model, images())[0].out_channels == 6


def test_widths_round_to_a_multiple():
    for scope in ("layer", "global"):
        model = nn.Sequential(unit(3, 30), unit(30, 44), head(44))
        thinned = check_thinning(model, images(), sparsity=0.45, round_to=8, scope=scope)
        assert thinned[0][0].out_channels % 8 == thinned[1][0].out_channels % 8 == 0


def test_thinning_twice_in_mid_run_slices_the_optimizer_and_refers_to_the_original_widths():
    model, x = Net(lambda m, x: m.fc(m.a(x).view(-1, 16 * 64)), a=unit(3, 16), fc=nn.Linear(1024, 5)), images()
    fresh = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters())
    policies = [
        {"prune": {"pattern": "filter", "sparsity": 0.25}, "start": 1},
        {"thin": {}, "start": 2},
        {"prune": {"pattern": "filter", "sparsity": 0.75}, "start": 3},
        {"thin": {}, "start": 4},
    ]
    scheduler = compress.Scheduler(model, {"policies": policies}, optimizer, epochs=6, steps_per_epoch=1, example=x)
    train_with(scheduler, model, optimizer, 1, x)
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
    alive = scheduler._core.masks["a.0.weight"].flatten(1).any(1)
    moments = optimizer.state[model.a[0].weight]["exp_avg"][alive]
    scheduler.step()
    assert torch.equal(optimizer.state[model.a[0].weight]["exp_avg"], moments) and len(moments) == 12
    train_with(scheduler, model, optimizer, 4, x)
    assert model.a[0].out_channels == 4 and optimizer.state[model.fc.weight]["step"] == 6
    compress.save(model, x, "thin.ckpt")
    assert difference(compress.load("thin.ckpt", model=fresh), model, x) == 0


def shuffle(x):
    batch, channels, height, width = x.shape
    return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)


BLOCKS = {
    "plain": lambda c: unit(c, c),
    "residual": lambda c: Net(lambda m, x: x + m.b(m.a(x)), a=unit(c, 6), b=unit(6, c)),
    "multiply": lambda c: Net(lambda m, x: x * m.a(x).sigmoid(), a=conv(c, c, 1)),
    "cat": lambda c: Net(lambda m, x: m.b(torch.cat([x, m.a(x)], 1)), a=unit(c, 5), b=unit(c + 5, c)),
    "cat and add": lambda c: Net(lambda m, x: x + torch.cat([m.a(x), m.b(x)], dim=1), a=unit(c, 4), b=unit(c, c - 4)),
    "split": lambda c: Net(
        lambda m, x: m.a((p := x.split([4, c - 4], 1))[0]) + m.b(p[1]), a=unit(4, c), b=unit(c - 4, c)
    ),
    "slice": lambda c: Net(lambda m, x: torch.cat([x[:, :4], m.a(x[:, 4:])], 1), a=unit(c - 4, c - 4)),
    "chunk": lambda c: Net(lambda m, x: torch.cat([(p := x.chunk(2, 1))[0], m.a(p[1])], 1), a=unit(c // 2, c // 2)),
    "gated chunk": lambda c: Net(lambda m, x: (p := m.a(x).chunk(2, 1))[0] * p[1].tanh(), a=conv(c, 2 * c, 1)),
    "glu": lambda c: nn.Sequential(conv(c, 2 * c, 1), nn.GLU(1)),
    "shuffle": lambda c: Net(lambda m, x: shuffle(x)),
    "shuffle module": lambda c: nn.ChannelShuffle(2),
    "depthwise": lambda c: unit(c, c, groups=c),
    "two groups": lambda c: unit(c, c, groups=2),
    "three groups": lambda c: unit(c, c, groups=3),
    "squeeze-excite": lambda c: Net(
        lambda m, x: x * m.b(m.a(x.mean((2, 3))).relu()).sigmoid()[..., None, None],
        a=nn.Linear(c, 4),
        b=nn.Linear(4, c),
    ),
    "layer scale": lambda c: Net(
        lambda m, x: x * m.gamma.reshape(1, -1, 1, 1), gamma=nn.Parameter(torch.rand(c) + 0.5)
    ),
    "channels last": lambda c: Net(lambda m, x: m.a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), a=nn.Linear(c, c)),
    "shared": lambda c: Net(lambda m, x: m.a(m.a(x)), a=unit(c, c)),
    "down and up": lambda c: nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(c, c, 2, 2), nn.PReLU(c)),
    "pixel shuffle": lambda c: nn.Sequential(conv(c, 4 * c, stride=2), nn.PixelShuffle(2)),
    "instance norm": lambda c: nn.InstanceNorm2d(c, affine=True),
}


def check_thinning_without_trial_pins(model, **keys):
    """The operators' rules must be right by themselves, so the trial may find no layer unsafe."""

    def trial(*arguments):
        assert unsafe_layers(*arguments) == {}
        return {}

    with mock.patch("compress.pruning.channel_pruner.unsafe_layers", trial):
        return check_thinning(model, images(), **keys)


@pytest.mark.parametrize("name", BLOCKS)
def test_each_operator_lets_its_neighbours_shrink(name):
    model = nn.Sequential(unit(3, 12), BLOCKS[name](12), unit(12, 6), head(6))
    thinned = check_thinning_without_trial_pins(model)
    assert thinned[0][0].out_channels == 6 and thinned[2][0].in_channels < 12


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(sorted(BLOCKS)), min_size=2, max_size=5),
    st.sampled_from([0.3, 0.5, 0.8]),
    st.sampled_from(["filter", "channel"]),
    st.sampled_from(["layer", "global"]),
)
def test_random_graphs_thin_to_the_masked_model(names, sparsity, pattern, scope):
    torch.manual_seed(len(names))
    model = nn.Sequential(unit(3, 12), *(BLOCKS[name](12) for name in names), unit(12, 16), head(16))
    thinned = check_thinning_without_trial_pins(
        model, sparsity=sparsity, pattern=pattern, scope=scope, criterion="random"
    )
    thinned.train()(images()).sum().backward()
    assert all(parameter.grad is not None for parameter in thinned.parameters())


def test_a_module_that_draws_in_python_is_opaque():
    skipping = Net(lambda m, x: x if m.training and torch.rand(1).item() < 0.5 else x + m.a(x), a=conv(8, 8))
    assert "draws random numbers in Python" in plan_of(
        nn.Sequential(unit(3, 8), skipping, unit(8, 8), head(8)), images()
    )


def test_a_model_that_keeps_its_activations_thins_and_exports():
    def forward(m, x):
        m.features = m.a(x)
        return m.out(m.features)

    model = Net(forward, a=unit(3, 8), out=head(8))
    model(images())
    compress.export(compress.prune(model, images(), pattern="filter", sparsity=0.5), images(), "model.onnx")
    assert isinstance(model.features, torch.Tensor)
