import pytest
import torch
from torch import nn

import compress
from compress.config.quantization import ActivationRule
from compress.quantization.statistics import clipped_range
from tests.distiller.loops import Loop, merged, schedule
from tests.helpers import images


def quantizer(kind, **keys):
    return schedule("quantizer", {"class": f"{kind}Quantizer", **keys})


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)
    )


def _asymmetric(w):
    scale = 7 / (w.max() - w.min())
    offset = (scale * w.min()).round()
    return ((scale * w - offset).round().clamp(0, 7) + offset) / scale


@pytest.mark.parametrize(
    ("kind", "keys", "formula"),
    [
        ("Dorefa", {}, lambda w: 2 * (7 * (w.tanh() / (2 * w.tanh().abs().max()) + 0.5)).round() / 7 - 1),
        ("Dorefa", {"bits_weights": 1}, lambda w: w.sign() * w.abs().mean()),
        ("WRPN", {}, lambda w: (w.clamp(-1, 1) * 3.5).round() / 3.5),
        ("QuantAwareTrainRangeLinear", {"mode": "ASYMMETRIC_SIGNED"}, _asymmetric),
        (
            "QuantAwareTrainRangeLinear",
            {"mode": "SYMMETRIC_RESTRICTED"},
            lambda w: (w * 3 / w.abs().max()).round() * w.abs().max() / 3,
        ),
    ],
)
def test_weights_follow_the_formula_and_learn(kind, keys, formula):
    layer = nn.Embedding(6, 5)
    Loop(layer, quantizer(kind, **{"bits_weights": 3} | keys))
    rounded = layer(torch.arange(6))
    rounded.sum().backward()
    assert torch.allclose(rounded, formula(layer.weight), atol=1e-6) and layer.weight.grad.any()


def test_pact_learns_its_clip_from_what_reaches_it():
    model = nn.Sequential(nn.ReLU(), nn.Linear(4, 1))
    keys = {"bits_activations": 2, "bits_weights": None, "act_clip_init_val": 3, "act_clip_decay": 0.5}
    group = Loop(model, quantizer("PACT", **keys)).optimizer.param_groups[1]
    x = torch.tensor([-1, 1.4, 3, 9], requires_grad=True)
    (y := model[0](x)).sum().backward()
    assert y.tolist() == [0, 1, 3, 3] and x.grad.tolist() == [0, 1, 0, 0]
    assert group["params"][0].grad == 2 and group["weight_decay"] == 0.5


def test_ranges_are_a_corrected_average_of_training_batches():
    model = nn.Sequential(nn.ReLU(), nn.Linear(1, 1))
    Loop(model, quantizer("QuantAwareTrainRangeLinear", mode="ASYMMETRIC_UNSIGNED", ema_decay=0.5))
    model[0](torch.tensor([0.0, 3])), model[0](torch.tensor([0.0, 6]))
    assert float(model.eval()[0](torch.tensor(100.0))) == pytest.approx(5)


def test_an_exact_key_wins_and_pruned_weights_stay_zero():
    overrides = {r"(0|3)": {"bits_weights": 2}, "module.3": {"bits_weights": None}}
    pruner = schedule("pruner", {"class": "SparsityLevelParameterPruner", "levels": {"6.weight": 0.5}})
    source = merged(quantizer("Dorefa", bits_weights=4, overrides=overrides), pruner)
    layers = Loop(cnn(), source).epoch(0, images()).model._quantizers.layers
    assert {layer.name: layer.grid.bits for layer in layers} == {"0": 2, "6": 4}
    assert (layers[1].integer_form().weight == 0).sum() == 256


def test_linear_training_exports_and_reloads(tmp_path):
    keys = {"bits_weights": 8, "bits_activations": 8, "mode": "ASYMMETRIC_UNSIGNED", "per_channel_wts": True}
    model = Loop(cnn(), quantizer("QuantAwareTrainRangeLinear", **keys)).epoch(0, images()).model.eval()
    compress.export(model, images(), "model.onnx")
    compress.save(model, images(), "model.ckpt")
    x = images()
    assert (tmp_path / "model.onnx").exists() and torch.equal(compress.load("model.ckpt", model=cnn())(x), model(x))


def test_post_training_overrides_reach_the_exported_file(tmp_path):
    overrides = {
        "0": {"input_overrides": {0: {"bits_activations": 6, "clip_acts": "NONE"}}, "clip_acts": "LAPLACE"},
        "6": {"bits_weights": None, "bits_activations": None},
    }
    instance = {
        "class": "PostTrainLinearQuantizer",
        "bits_activations": 4,
        "bits_parameters": 5,
        "overrides": overrides,
    }
    batch = images(16)
    model = Loop(cnn().eval(), {"quantizers": {"it": instance}}).scheduler.quantize([batch])
    assert [(part.name, part.grid.bits) for part in model._quantizers] == [(":x", 6), ("2", 4), ("0", 5), ("3", 5)]
    assert model._quantizers.activations[0].bounds.tolist() == [batch.min(), batch.max()]
    compress.export(model, 3 * batch, "model.onnx")
    assert (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(
    ("keys", "before_relu", "bounds"),
    [
        ({"clip": "average"}, True, (0, 6)),
        ({"clip": "std", "n_stds": 5.0}, False, (-8, 11)),
        ({"clip": "gauss", "grid": "symmetric"}, False, (-6.1, 6.1)),
        ({"clip": "laplace"}, False, (-4, 6.06)),
        ({"clip": "laplace"}, True, (0, 6.2)),
    ],
)
def test_clipping(keys, before_relu, bounds):
    record = {"min": -8, "max": 20, "avg_min": -4, "avg_max": 6, "mean": 1, "std": 2, "b": 1}
    assert clipped_range(record, ActivationRule(bits=4, **keys), before_relu) == pytest.approx(bounds)
