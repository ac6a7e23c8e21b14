import re
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compress.codec import encoder, planning, rendering, sampling
from compress.codec.container import read, unpack
from compress.codec.encoder import encode, pack_within
from compress.codec.model import CodecSiren
from compress.codec.rendering import picture_psnr, render
from compress.errors import InputError
from compress.training.muon import Muon
from tests.codec.helpers import FIXTURES, cat, mean_colour


def untrained(shape, weights=300):
    return CodecSiren(planning.layout_for(torch.Size(shape), weights), [0.5] * shape[0], torch.Generator())


@pytest.mark.parametrize(
    ("shape", "bpp"), [((24, 36, 3), 4), ((30, 20, 1), 3), ((1, 9, 3), 100), ((90, 1, 1), 12)], ids=str
)
def test_a_picture_comes_back_within_its_rate(shape, bpp):
    picture = cat(*shape)
    content = encode(picture, bpp, steps=150)
    back = render(unpack(content))
    assert 8 * len(content) <= bpp * shape[0] * shape[1]
    assert back.shape == picture.shape
    assert picture_psnr(picture, back) > picture_psnr(picture, mean_colour(picture)) + 2


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 4)])
def test_a_flat_picture_is_nearly_exact(shape):
    picture = torch.full(shape, 200, dtype=torch.uint8)
    assert picture_psnr(picture, render(unpack(encode(picture, 1000, steps=100)))) > 45


def test_the_budget_is_used_and_more_of_it_is_better():
    picture = cat()
    small, large = (encode(picture, bpp, steps=200) for bpp in (1.5, 6))
    assert 0.95 * 648 <= len(large) <= 648
    assert picture_psnr(picture, render(unpack(large))) > picture_psnr(picture, render(unpack(small))) + 2


def test_the_penalty_of_a_tiny_budget_does_not_wipe_out_the_network():
    picture = cat(128, 192)
    back = render(unpack(encode(picture, 0.03, steps=300)))
    assert picture_psnr(picture, back) > picture_psnr(picture, mean_colour(picture)) + 0.5


def test_steps_and_a_seed_decide_the_file():
    first, again, other = (encode(cat(8, 8), 20, steps=10, seed=seed) for seed in (0, 0, 1))
    assert first == again != other


def test_the_minimum_rate_that_a_refusal_names_is_enough():
    with pytest.raises(InputError, match=r"minimum is \d+ bytes") as refusal:
        encode(cat(), 0.01)
    least = float(re.search(r"--bpp (\S+)", str(refusal.value))[1])
    assert 8 * len(encode(cat(), least, steps=10)) <= least * 24 * 36
    with pytest.raises(InputError, match="minimum"):
        encode(cat(), least * 0.97)


@settings(max_examples=60)
@given(st.sampled_from([1, 3]), st.integers(1, 9000), st.integers(1, 9000), st.integers(0, 400) | st.integers(0, 10**6))
def test_a_planned_network_fits_the_format_and_the_budget(channels, height, width, spare):
    shape = torch.Size([channels, height, width])
    budget = planning.minimum_bytes(shape) + spare
    layout = planning.plan_steps(shape, budget).layout
    layout.check_limits()
    assert planning._empty_bytes(layout) <= budget


def test_packing_meets_any_possible_budget_and_refuses_the_rest():
    model = untrained((3, 20, 20))
    weights, least = model.weights(), planning._empty_bytes(model.layout)
    for budget in (least, least + 40):
        assert budget - 8 <= len(pack_within(model, weights, budget)) <= budget
    with pytest.raises(InputError, match="even without weights"):
        pack_within(model, weights, least - 1)


@pytest.mark.parametrize(
    ("picture", "message"),
    [(torch.zeros(3, 4, 4), "uint8"), (torch.zeros(1, 1, 70_000, dtype=torch.uint8), "65,535. Scale it down")],
)
def test_what_is_no_picture_for_the_format_is_refused(picture, message):
    with pytest.raises(InputError, match=message):
        encode(picture, 100)


@pytest.mark.parametrize(("deadline", "steps"), [(500, 500), (-5, 100)])
def test_the_schedule_ends_at_the_deadline_but_skips_no_phase(monkeypatch, deadline, steps):
    monkeypatch.setattr(encoder, "time", SimpleNamespace(monotonic=count().__next__))
    assert len(list(encoder._by_the_clock(deadline))) == steps


@pytest.mark.parametrize(("bf16_cost", "dtype"), [(1e-6, torch.bfloat16), (3e-5, torch.float32)])
def test_the_plan_follows_the_measured_speed(monkeypatch, bf16_cost, dtype):
    monkeypatch.setattr(planning, "_training_seconds", {torch.float32: 3e-6, torch.bfloat16: bf16_cost}.get)
    monkeypatch.setattr(planning, "_rendering_seconds", lambda layout: 1e-6)
    short, long = (planning.plan_seconds(torch.Size([3, 3000, 4000]), 225_000, seconds) for seconds in (20, 600))
    assert short.dtype == long.dtype == dtype
    assert 4 * short.layout.parameters < long.layout.parameters


def test_training_works_in_bf16_and_with_cells_of_many_pixels(monkeypatch):
    picture = cat(23, 35)
    effort = planning.Effort(planning.layout_for(picture.shape, 500), torch.bfloat16, 256, 0)
    monkeypatch.setattr(encoder, "plan_steps", lambda *_: effort)
    monkeypatch.setattr(sampling, "_MOST_CELLS", 100)
    back = render(unpack(encode(picture, 3, steps=250)))
    assert picture_psnr(picture, back) > picture_psnr(picture, mean_colour(picture)) + 3


def test_drawing_by_error_leaves_the_loss_unbiased():
    errors = sampling.ErrorMap(20, 30)
    errors.errors[:] = torch.linspace(0, 1, 600) ** 4
    errors.refresh()
    drawn = errors.errors[errors.pool]
    assert drawn.mean() > 1.5 * errors.errors.mean()
    assert torch.isclose((drawn * errors.weights[errors.pool]).mean(), errors.errors.mean(), rtol=1e-4)


@pytest.mark.parametrize("name", ["spectrum", "bands"])
def test_tiles_and_scale_show_the_same_picture(monkeypatch, name):
    network = read(FIXTURES / f"{name}.siren")
    whole = render(network).int()
    monkeypatch.setattr(rendering, "TILE", 101)
    assert (render(network, 3)[:, 1::3, 1::3] - whole).abs().max() <= 1
    assert render(network, 1e-9).shape[1:] == (1, 1)


@pytest.mark.parametrize(("include_first", "hidden"), [(False, 1), (True, 2)])
def test_muon_can_take_the_first_matrix(include_first, hidden):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    groups = Muon(model.parameters(), include_first=include_first).param_groups
    assert [len(group["params"]) for group in groups] == [6 - hidden, hidden]


def test_a_large_picture_is_told_how_long_its_budget_would_take(monkeypatch):
    monkeypatch.setattr(planning, "_training_seconds", lambda _: 1e-6)
    monkeypatch.setattr(planning, "_rendering_seconds", lambda _: 3e-7)
    shape, budget = torch.Size([3, 3000, 4000]), 225_000

    def told(seconds):
        return planning.shortfall(shape, budget, planning.plan_seconds(shape, budget, seconds)) or ""

    seconds = int(told(120).partition("--seconds ")[2].split()[0])
    assert "of the 0.15 bits a pixel" in told(120) and "--seconds" not in told(seconds)
    assert "--seconds" in told(seconds / 5)
