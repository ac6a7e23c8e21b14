import weakref
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from torch import nn

import compress
from compress.config.exporting import ExportSettings
from compress.core.modules import predict, relative_error
from compress.exporting.packing import PackWeights
from compress.exporting.rewrites import ShortenNames
from compress.exporting.runtime import OnnxModel
from compress.exporting.verification import verify
from compress.quantization.quantized import quantizers_of
from tests.helpers import ROOT, Net, enliven, images, small_cnn, unit


def constant_model(tensor, opset):
    output = helper.make_tensor_value_info("output", helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)
    graph = helper.make_graph(
        [helper.make_node("Identity", ["weight"], ["output"])],
        "g",
        [],
        [output],
        [numpy_helper.from_array(tensor, "weight")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def after_packing(proto):
    packed = ir.to_proto(ir.passes.Sequential(PackWeights(), ShortenNames())(ir.from_proto(proto)).model)
    del packed.graph.value_info[:]
    return packed


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=3),
    st.sampled_from([0, 0.0002, 0.003, 0.05, 0.2, 0.6, 1]),
    st.sampled_from([("float32", 100), ("int8", 127), ("int8", 7)]),
    st.sampled_from([18, 21]),
    st.integers(0, 99),
)
def test_packing_equals_the_plain_tensor_and_is_never_larger(shape, density, kind, opset, seed):
    rng = np.random.default_rng(seed)
    tensor = (rng.uniform(-kind[1], kind[1], shape) * (rng.random(shape) < density)).astype(kind[0])
    plain = constant_model(tensor, opset)
    packed = after_packing(plain)
    onnx.checker.check_model(packed, full_check=True)
    assert np.array_equal(onnxruntime.InferenceSession(packed.SerializeToString()).run(None, {})[0], tensor)
    assert packed.ByteSize() <= plain.ByteSize() + 40
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "folded.onnx", 4
    onnxruntime.InferenceSession(packed.SerializeToString(), options)
    assert {node.op_type for node in onnx.load("folded.onnx").graph.node} <= {"Identity"}, "unpacking must cost nothing"


@pytest.mark.parametrize("gap", [15, 16, 255, 256, 510, 65535, 65536])
def test_gaps_at_the_limits_of_their_types(gap):
    tensor = np.zeros(3 * gap + 3000, np.int8)
    tensor[[0, gap, 2 * gap, -1]] = 3
    tensor[-2000::5] = -2
    model = after_packing(constant_model(tensor, 21))
    assert np.array_equal(onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0], tensor)


def test_a_pruned_model_is_one_small_standard_file_with_a_free_batch():
    model, x = compress.prune(compress.models.build("lenet5"), sparsity=0.9), torch.randn(7, 1, 28, 28)
    packed, plain = (
        compress.export(model, x[:1], "packed.onnx"),
        compress.export(model, x[:1], "plain.onnx", pack=False),
    )
    onnx.checker.check_model(packed, full_check=True)
    assert plain.stat().st_size > 7 * packed.stat().st_size and {path.name for path in Path().iterdir()} == {
        "packed.onnx",
        "plain.onnx",
    }
    assert {node.domain for node in onnx.load(packed).graph.node} == {""} and str(
        ROOT
    ).encode() not in packed.read_bytes()
    assert torch.equal(OnnxModel(packed)(x), OnnxModel(plain)(x))


def test_export_thins_by_itself_and_leaves_the_model_alone():
    model = Net(lambda m, x: m.fc(m.a(x).view(-1, 512)), a=unit(3, 8), fc=nn.Linear(512, 5))
    compress.prune(enliven(model, images()), images(), pattern="filter", sparsity=0.5)
    path, x = compress.export(model, images(), "model.onnx", batch=4), images(6)
    assert [4, 3, 3, 3] in [list(tensor.dims) for tensor in onnx.load(path).graph.initializer] and model.a[
        0
    ].out_channels == 8
    assert OnnxModel(path).fixed_batch == 4 and relative_error([OnnxModel(path)(x)], predict(model, x)) < 1e-4


@pytest.mark.parametrize("quantized", [False, True])
def test_a_mismatch_fails_and_leaves_no_model_file(quantized, monkeypatch):
    def shuffle_filters(_, model):
        weight = next(value for value in model.graph.initializers.values() if len(value.shape) == 4)
        weight.const_value = ir.tensor(np.roll(weight.const_value.numpy(), 1, 0))
        return ir.passes.PassResult(model, True)

    model = enliven(small_cnn(), images())
    monkeypatch.setattr(PackWeights, "call", shuffle_filters)
    with pytest.raises(compress.CheckError, match="matches torch"):
        compress.export(compress.quantize(model, [images(64)]) if quantized else model, images(), "model.onnx")
    assert [path.name for path in Path().iterdir()] == ["model.failed.onnx"]


@pytest.mark.parametrize("size", [1, 2])
def test_a_batch_axis_that_the_code_freezes_is_an_error(size):
    model = Net(lambda m, x: m.fc(x.reshape(size, 10)), fc=nn.Linear(10, 2))
    with pytest.raises(compress.CompressError, match="batch"):
        compress.export(model, torch.randn(size, 10), "model.onnx")
    assert OnnxModel(compress.export(model, torch.randn(size, 10), "model.onnx", batch=size)).fixed_batch == size


@pytest.mark.parametrize(("error", "passes"), [(0.0009, True), (0.0011, False)])
def test_a_float_file_may_differ_by_a_thousandth_of_the_largest_output(error, passes):
    model, other = nn.Linear(10, 5, bias=False), nn.Linear(10, 5, bias=False)
    other.weight.data = model.weight.data * (1 + error)
    content = compress.export(other, x := torch.randn(4, 10), "model.onnx").read_bytes()
    assert verify(content, model, x, ExportSettings())[0].passed == passes


@pytest.mark.parametrize(("multiple", "passes"), [(1, True), (4, False)])
def test_an_int8_file_may_differ_by_little_more_than_its_rounding_noise(multiple, passes):
    x = torch.randn(64, 10)
    model = compress.quantize(nn.Sequential(nn.Linear(10, 5)), [x])
    content, quantizers = compress.export(model, x, "model.onnx").read_bytes(), quantizers_of(model)
    with quantizers.only(*quantizers.layers):
        without_noise = model(x)
    quantizers.layers[0].shift += multiple * (model(x) - without_noise).abs().max().detach()
    assert verify(content, model, x, ExportSettings())[0].passed == passes


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_a_noisy_int8_file_is_still_checked_tightly(activations):
    model, x = nn.Sequential(nn.Linear(10, 10), nn.Hardswish(), nn.Linear(10, 5)), torch.randn(64, 10)
    x[:, 0] *= 300
    model[0].weight.data[:, 0] = 0
    content = compress.export(
        compress.quantize(model, [x], smooth=False, activations=activations), x, "a.onnx"
    ).read_bytes()
    model[2].weight.data *= 1.02
    quantizers_of(model).layers[1].log_scale.data += 0.0198  # the same integers, each 2% larger
    *loose, tight = verify(content, model, x, ExportSettings())
    assert loose[0].passed and not tight.passed and "unrounded" in tight.name


@pytest.mark.parametrize(("dtype", "opset"), [("int8", 18), ("int8", 21), ("float32", 18)])
def test_a_large_bit_mask_folds_with_few_bytes_for_each_weight(dtype, opset, monkeypatch):
    monkeypatch.setattr("compress.exporting.packing._SORTED_FROM", 1 << 20)
    rng = np.random.default_rng(0)
    tensor = (rng.uniform(1, 7, (1024, 1024)) * (rng.random((1024, 1024)) < 0.5)).astype(dtype)
    packed, options = after_packing(constant_model(tensor, opset)), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "folded.onnx", 4
    assert np.array_equal(onnxruntime.InferenceSession(packed.SerializeToString(), options).run(None, {})[0], tensor)
    assert len(onnx.load("folded.onnx").graph.node) <= 1 and packed.ByteSize() < 0.68 * tensor.nbytes
    made = [ir.from_proto(v) for v in onnx.shape_inference.infer_shapes(packed).graph.value_info]
    assert sum(np.prod(v.shape.numpy()) * v.dtype.itemsize for v in made) < 5.2 * tensor.nbytes + 2 * tensor.size


@pytest.mark.parametrize("epsilon", [1e-8, 1e-12])
def test_a_small_epsilon_stays_in_the_file(epsilon):
    model = Net(lambda _, x: x / (x.abs().sum(1, keepdim=True) + epsilon))
    file = OnnxModel(compress.export(model, torch.randn(4, 8), "model.onnx"))
    assert torch.equal(file(torch.zeros(2, 8)), torch.zeros(2, 8))


def test_a_factor_near_one_stays_in_the_file():
    model, x = Net(lambda _, x: x * 1.000005), torch.randn(4, 8)
    assert torch.equal(OnnxModel(compress.export(model, x, "model.onnx"))(x), model(x))


def test_an_unloaded_file_frees_its_session_and_loads_again():
    model, x = nn.Linear(8, 2), torch.randn(4, 8)
    file = OnnxModel(compress.export(model, x, "model.onnx"))
    before, session = file(x), weakref.ref(file.session)
    file.unload()
    assert session() is None and torch.equal(file(x), before)
