import copy
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as F

import compress
from compress.core.layers import layer_weights
from compress.core.modules import predict, relative_error
from compress.exporting.runtime import OnnxModel, operator_counts
from compress.quantization.grid import Grid
from compress.quantization.quantized import quantizers_of
from tests.helpers import (
    Net,
    conv,
    difference,
    enliven,
    head,
    images,
    mlp,
    same_state,
    small_cnn,
    train_with,
    unit,
    zeros,
)

CALIBRATION = [torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(4)]
X = CALIBRATION[0]
PLAIN = {"equalize": False, "rounding": "nearest", "bias_correction": False}


def residual_cnn():
    def forward(m, x):
        y = F.max_pool2d(m.a(x), 2)
        y = F.relu(y + m.b(y))
        return m.out(m.d(torch.cat([y, m.c(y)], 1)))

    return enliven(Net(forward, a=unit(3, 16), b=unit(16, 16)[:2], c=unit(16, 8), d=unit(24, 16), out=head(16)), X)


def quantized(model, **keys):
    return compress.quantize(copy.deepcopy(model), CALIBRATION, **keys)


def exported(model, example=X, **keys):
    path = compress.export(model, example, "model.onnx", **keys)
    return path, [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]


def noise(model, reference):
    x = torch.cat(CALIBRATION)
    return float((predict(model, x)[0] - predict(reference, x)[0]).square().mean())


def qat(model, steps=6, optimizer=None, policies=(), **keys):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01, 0.9)
    schedule = {"policies": [*policies, {"quantize": {"method": "qat"} | keys}]}
    return compress.Scheduler(
        model.train(), schedule, optimizer, epochs=1, steps_per_epoch=steps, data=CALIBRATION
    ), optimizer


def test_the_default_file_runs_wholly_in_integers_and_cannot_saturate():
    model = quantized(residual_cnn())
    path, tensors = exported(model, pack=False)
    weights = [tensor for tensor in tensors if tensor.ndim > 1]
    assert len(weights) == 5 and all(
        w.dtype == np.int8 and 2 * 255 * np.abs(w.astype(int)).max() <= 32767 for w in weights
    )
    integer = {"QLinearConv": 4, "QLinearAdd": 1, "QLinearConcat": 1, "QLinearGlobalAveragePool": 1, "QGemm": 1}
    assert operator_counts(path) == {"integer": integer, "float": {}}
    stored = {tensor.tobytes() for tensor in tensors}
    quantizers = quantizers_of(model)
    scales = [q.scale for q in quantizers.activations] + [layer.integer_form().scale for layer in quantizers.layers]
    assert all(scale.detach().numpy().tobytes() in stored for scale in scales)


@pytest.mark.parametrize("target", ["vnni", "arm", "tensorrt"])
def test_targets_set_types_ranges_and_symmetry(target):
    from compress.config.exporting import ExportSettings
    from compress.exporting.exporter import deployable, serialize

    model = quantized(compress.prune(residual_cnn(), sparsity=0.8), target=target, rounding="nearest")
    graph = onnx.load_from_string(serialize(deployable(model, X), X, ExportSettings(target=target), {})).graph
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [tensors[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert {point.dtype.name for point in zero_points} == {"uint8" if target == "vnni" else "int8"}
    assert max(int(layer.integer_form().weight.abs().max()) for layer in quantizers_of(model).layers) == 127
    assert any(node.op_type == "CumSum" for node in graph.node) == (target != "tensorrt")
    if target == "tensorrt":
        assert not any(point.any() for point in zero_points) and not any(t.dtype == np.int32 for t in tensors.values())
    assert OnnxModel(compress.export(model, X, "model.onnx")).metadata("full_range_weights")
    with pytest.raises(compress.InputError, match=f"quantized for the {target} target"):
        compress.export(model, X, "model.onnx", target="portable")


def test_a_cpu_that_would_overflow_still_builds_and_scores_a_vnni_file(monkeypatch, caplog):
    for module in ("runtime", "exporter"):
        monkeypatch.setattr(f"compress.exporting.{module}.full_range_overflows", lambda: True)
    model = quantized(residual_cnn(), target="vnni")
    assert relative_error([OnnxModel(compress.export(model, X, "model.onnx"))(X)], predict(model, X)) < 0.02
    assert "use the portable target" in caplog.text


@pytest.mark.parametrize("bits", [8, 4])
def test_openvino_runs_its_target(bits):
    openvino = pytest.importorskip("openvino")
    model = quantized(compress.prune(residual_cnn(), sparsity=0.8), target="openvino", weight_bits=bits)
    path = exported(model)[0]
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert relative_error([torch.from_numpy(compiled(X.numpy())[0])], predict(model, X)) < 0.03
    assert (onnx.TensorProto.INT4 in {tensor.data_type for tensor in onnx.load(path).graph.initializer}) == (bits == 4)
    layers = [operator.get_rt_info() for operator in compiled.get_runtime_model().get_ordered_ops()]
    convolutions = [layer for layer in layers if layer["layerType"].astype(str) == "Convolution"]
    assert {layer["runtimePrecision"].astype(str) for layer in convolutions} == {"u8"}


def test_few_bits_halve_the_file_and_still_run_in_integers():
    model = enliven(nn.Sequential(unit(3, 64), unit(64, 128), head(128)), X)
    sizes = {bits: exported(quantized(model, weight_bits=bits))[0].stat().st_size for bits in (8, 4)}
    assert sizes[8] - sizes[4] > 0.49 * (64 * 27 + 128 * 64 * 9) and operator_counts(Path("model.onnx"))["float"] == {}


@pytest.mark.parametrize("bits", range(2, 9))
def test_weights_use_no_more_levels_than_their_bits(bits):
    layer = quantizers_of(quantized(residual_cnn(), weight_bits=bits, target="vnni")).layers[3]
    assert layer.grid.bits == bits and 2 ** (bits - 1) < len(layer.integer_form().weight.unique()) <= 2**bits


def test_overrides_exclusions_and_asymmetric_weights():
    override = {"targets": "b*", "weight_bits": 4, "per_channel": False, "symmetric_weights": False}
    model = quantized(residual_cnn(), exclude="c", overrides=[override], symmetric_activations=True)
    layers = {layer.name: layer for layer in quantizers_of(model).layers}
    assert (
        list(layers) == ["a.0", "b.0", "d.0", "out.2"]
        and layers["b.0"].grid == Grid(-8, 7, False)
        and layers["b.0"].scale.ndim == 0
    )
    assert sum(operator_counts(exported(model)[0])["float"].get(name, 0) for name in ("Conv", "FusedConv")) == 1


def test_folding_never_changes_the_float_result():
    def forward(m, x):
        y = m.a(x)
        y = m.norm(y) + y
        return m.out(m.plain(m.b(m.first(m.twice(y)) + m.second(m.twice(y)))))

    norms = {
        "norm": nn.BatchNorm2d(8),
        "first": nn.BatchNorm2d(8),
        "second": nn.BatchNorm2d(8),
        "plain": nn.BatchNorm2d(8, affine=False),
    }
    model = enliven(Net(forward, a=conv(3, 8), twice=conv(8, 8), b=conv(8, 8), out=head(8), **norms), X)
    result = quantized(model, **PLAIN)
    assert [layer.name for layer in quantizers_of(result).layers if layer.norm] == ["b"]
    with quantizers_of(result).only():
        assert difference(result, model, X) < 1e-5
    assert difference(result, model, X) < 0.05 and exported(quantized(model))


@pytest.mark.parametrize("per_channel", [True, False])
def test_equalization_keeps_the_float_result_and_lowers_the_error(per_channel):
    model = residual_cnn()
    factors = torch.logspace(-1.5, 1.5, 16)
    for tensor in (model.d[1].weight, model.d[1].bias):
        tensor.data *= factors
    model.out[2].weight.data /= factors
    result = quantized(model, **PLAIN | {"equalize": True}, per_channel=per_channel)
    assert noise(result, model) < 0.5 * noise(quantized(model, **PLAIN, per_channel=per_channel), model)
    with quantizers_of(result).only():
        assert difference(result, model, X) < 1e-5


@pytest.mark.parametrize("refinement", [{"rounding": "compensated"}, {"bias_correction": True}])
def test_each_refinement_lowers_the_error(refinement):
    model = residual_cnn()
    assert noise(quantized(model, weight_bits=3, **PLAIN | refinement), model) < 0.7 * noise(
        quantized(model, weight_bits=3, **PLAIN), model
    )


def test_calibration_methods_treat_an_outlier_as_they_should():
    data = torch.rand(1_000_000, 1)
    data[0] = 3

    def highest(**keys):
        return float(
            quantizers_of(compress.quantize(nn.Sequential(nn.Linear(1, 2)), [data], **keys)).activations[0].bounds[1]
        )

    assert highest(observer="minmax") == 3
    assert highest(observer="percentile", percentile=90) == pytest.approx(0.9, abs=0.01)
    assert 1 < highest(observer="mse") < 2.5


def test_dead_filters_and_silent_relus_get_sound_scales():
    model = nn.Sequential(conv(3, 4), nn.ReLU(), conv(4, 4), nn.ReLU(), conv(4, 4), nn.ReLU(), head(4))
    model[0].weight.data[0], model[0].bias.data[:2] = 0, 1
    model[0].weight.data[1] = 1e-9
    model[2].bias.data[:] = -100
    result = quantized(model, **PLAIN)
    forms = [layer.integer_form() for layer in quantizers_of(result).layers]
    assert all(((form.scale > 0) & form.scale.isfinite()).all() and form.bias.abs().max() < 2**31 for form in forms)
    assert (forms[0].bias * forms[0].bias_scale)[:2].tolist() == pytest.approx([1, 1], rel=1e-5)
    assert difference(result, model, X) < 0.05 and exported(result)


def test_pruned_weights_stay_zero_in_the_exported_tensors():
    model = compress.prune(residual_cnn(), sparsity=0.8)
    result = quantized(model)
    stored = {tensor.shape: tensor for tensor in exported(result, pack=False)[1]}
    assert all(not stored[tuple(weight.shape)][(weight == 0).numpy()].any() for weight in layer_weights(model).values())


def test_calibration_holds_on_to_no_batch():
    alive, most = weakref.WeakSet(), 0

    def batches():
        nonlocal most
        for _ in range(20):
            alive.add(batch := images())
            most = max(most, len(alive))
            yield batch

    model = compress.quantize(small_cnn().eval(), batches())
    assert most <= 2 and quantizers_of(model).layers[0].error_db > 20


def test_max_drop_keeps_the_worst_layer_in_float():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4))
    data = torch.randn(500, 8)
    data[:, 0] *= 1e4  # swamps the other inputs of the first layer
    model[0].weight.data[:, 0] = 0
    result = compress.quantize(model, [data], max_drop=5, smooth=False)
    assert [layer.name for layer in quantizers_of(result).layers] == ["1", "2"]


def test_a_transformers_linear_layers_run_in_integers():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), nn.Linear(16, 3)).eval()
    tokens = torch.randn(32, 5, 16)
    result = compress.quantize(copy.deepcopy(model), [tokens], activations="static")
    assert difference(result, model, tokens) < 0.05 and operator_counts(exported(result, tokens)[0])["integer"] == {
        "QGemm": 5
    }


def test_padding_modes_and_other_ranks():
    layers = [
        nn.Conv1d(3, 8, 4, padding="same"),
        nn.ReLU6(),
        nn.Conv1d(8, 8, 3, 2, 2, 2, 2, padding_mode="reflect"),
        nn.Flatten(),
        nn.Linear(40, 3),
    ]
    model, x = nn.Sequential(*layers).eval(), torch.randn(32, 3, 10)
    result = compress.quantize(copy.deepcopy(model), [x])
    assert difference(result, model, x) < 0.05 and exported(result, x)


def test_a_siren_with_weights_only():
    model, coordinates = compress.models.build("siren", width=32), torch.rand(256, 2)
    result = compress.quantize(copy.deepcopy(model), [coordinates], weights_only=True)
    path, tensors = exported(result, coordinates)
    assert not quantizers_of(result).activations and sum(t.dtype == np.int8 and t.ndim == 2 for t in tensors) == 5
    assert relative_error([OnnxModel(path)(coordinates)], predict(model, coordinates)) < 0.1


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ([], {}, "calibration data is empty"),
        ([X, X * torch.nan], {}, "calibration inputs have NaN"),
        ([X], {"weight_bits": 9}, "weight_bits: should be less than or equal to 8"),
        ([X], {"overrides": [{"targets": "0", "weight_bits": 1}]}, "overrides.0.weight_bits"),
        ([X], {"target": "tensorrt", "symmetric_weights": False}, "symmetric weights only"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_alone(data, keys, message):
    model = enliven(small_cnn(), X)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(compress.InputError, match=message):
        compress.quantize(model, data, **keys)
    assert same_state(model.state_dict(), before)


def test_an_infinite_activation_names_its_layer():
    model = small_cnn().eval()
    model[1][0].bias.data[0] = torch.inf
    with pytest.raises(compress.InputError, match=r"the output of 1\.0 has NaN or infinite"):
        quantized(model)


def test_fake_quantization_has_the_straight_through_and_step_size_gradients():
    values, scale = torch.tensor([0.3, 1.2, 9.0], requires_grad=True), torch.tensor(0.5, requires_grad=True)
    rounded = Grid(-4, 3, True).round(values, scale, torch.zeros(()))
    rounded.sum().backward()
    assert rounded.tolist() == [0.5, 1.0, 1.5] and values.grad.tolist() == [1, 1, 0]
    assert scale.grad.item() == pytest.approx((1 - 0.6) + (2 - 2.4) + 3)


@pytest.mark.parametrize("per_channel", [True, False])
def test_qat_is_finite_for_any_batch_norm_scale_and_trains_what_it_exports(per_channel):
    model = residual_cnn()
    model.a[1].weight.data[:3] = torch.tensor([0, -0.5, 1e-12])
    scheduler, optimizer = qat(model, per_channel=per_channel, freeze_norms=0)
    assert relative_error(predict(model, X, training=True), predict(model, X)) < 0.03
    train_with(scheduler, model, optimizer, 2, X)
    assert all(p.isfinite().all() and (p.grad is None or p.grad.isfinite().all()) for p in model.parameters())


@pytest.mark.parametrize("ranges", ["learned", "tracked"])
def test_ranges_and_statistics_move_in_training_only_and_only_until_frozen(ranges):
    model = residual_cnn()
    scheduler, optimizer = qat(
        model, ranges=ranges, freeze_ranges="2 steps", freeze_norms="4 steps", policies=[{"prune": {"sparsity": 0.5}}]
    )
    watched, moved = (quantizers_of(model).activations[1].log_scale, model.a[1].running_mean), []
    for _ in range(3):
        state = copy.deepcopy(model.state_dict())
        model.eval()(3 * X)
        assert same_state(model.state_dict(), state)
        before = [tensor.clone() for tensor in watched]
        train_with(scheduler, model.train(), optimizer, 2, X)
        moved.append([not torch.equal(*pair) for pair in zip(before, watched, strict=True)])
    assert moved == [[True, True], [False, True], [False, False]] and zeros(model)["a.0.weight"] == 216


@pytest.mark.parametrize("ranges", ["learned", "tracked"])
def test_an_overflow_poisons_no_range(ranges):
    model = nn.Sequential(conv(3, 4), nn.ReLU(), head(4))
    scheduler, _ = qat(model, ranges=ranges)
    (model(X * torch.inf).sum() * torch.inf).backward()
    scheduler.step()
    assert all(tensor.isfinite().all() for tensor in quantizers_of(model).state_dict().values())


def test_a_quantized_model_loads_into_a_new_instance():
    model = quantized(compress.prune(residual_cnn(), X, pattern="filter", sparsity=0.5))
    compress.save(model, X, "model.ckpt")
    assert model.a[0].out_channels == 8 and difference(compress.load("model.ckpt", model=residual_cnn()), model, X) == 0


def test_equalization_leaves_a_weight_alone_that_is_also_read_directly():
    model = Net(lambda m, x: F.linear(m.b(m.a(x).relu()).relu(), m.a.weight.t()), a=nn.Linear(6, 8), b=nn.Linear(8, 8))
    x = torch.randn(64, 6)
    assert difference(compress.quantize(copy.deepcopy(model), [x]), model, x) < 0.05


def test_a_part_that_was_quantized_alone_is_not_exported_as_float():
    model = small_cnn().eval()
    compress.quantize(model[0], CALIBRATION)
    with pytest.raises(compress.InputError, match="quantized by itself"):
        compress.export(model, X, "model.onnx")


def test_gradients_still_score_the_weights_of_a_quantized_model():
    x = torch.randn(32, 10)
    model = compress.quantize(mlp(), [x])
    compress.prune(model, sparsity=0.5, criterion="taylor", data=[(x, None)], loss=lambda y, _: y.square().mean())
    assert 0 < (model[0].weight[:10] == 0).sum() < 90


def test_quantize_warns_when_its_result_is_far_from_the_original(caplog):
    class Spectrum(nn.Module):
        """A Fourier front end as a frozen convolution, whose quiet bands drown in the rounding of the loud ones."""

        def __init__(self):
            super().__init__()
            self.fourier, self.head = nn.Conv1d(1, 32, 32, 16, bias=False).requires_grad_(False), nn.Conv1d(16, 4, 1)
            basis = torch.fft.fft(torch.eye(32))[1:17] * torch.hann_window(32)
            self.fourier.weight.copy_(torch.cat([basis.real, basis.imag])[:, None])

        def forward(self, x):
            real, imaginary = self.fourier(x).chunk(2, 1)
            return self.head((real.square() + imaginary.square() + 1e-12).log())

    sounds = torch.sin(torch.arange(256) * 0.4 + torch.rand(32, 1, 1) * 6) + 1e-4 * torch.randn(32, 1, 256)
    compress.quantize(Spectrum().eval(), [sounds], exclude=["fourier"])
    assert "off by" not in caplog.text
    compress.quantize(Spectrum().eval(), [sounds], equalize=False)
    assert "off by" in caplog.text and "max_drop" in caplog.text
