"""The checks of a file reject wrong files, and only those."""

import functools

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import compress
from benchmarks.families import from_config, tokens
from compress.config.exporting import ExportSettings
from compress.core.modules import predict, relative_error
from compress.exporting.exporter import serialize
from compress.exporting.runtime import OnnxModel
from compress.exporting.verification import verify
from compress.quantization.quantized import quantizers_of
from tests.helpers import Net

X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
DECODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 64,
}
UNPACKED = ExportSettings(pack=False)


@functools.cache
def model_and_file(activations):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).eval()
    model[2].bias.data *= 0.03  # Without it, the outputs move by less than rounding moves them.
    compress.quantize(model, [X], activations=activations)
    return model, serialize(model, X, UNPACKED, {})


class Graph:
    def __init__(self, content):
        self.file = onnx.load_from_string(content)
        self.tensors = {tensor.name: tensor for tensor in self.file.graph.initializer}

    def nodes(self, operator):
        return [node for node in self.file.graph.node if node.op_type == operator]

    def named(self, ending):
        return [tensor for name, tensor in self.tensors.items() if ".layers." in name and name.endswith(ending)]


def change(tensor, function):
    tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(function(numpy_helper.to_array(tensor))), tensor.name))


def swap(first, second):
    first.raw_data, second.raw_data = second.raw_data, first.raw_data


def swapped_weight_scales(graph):
    swap(*[tensor for tensor in graph.named(".scale") if tensor.dims][:2])


def swapped_activation_scales(graph):
    swap(*(graph.tensors[node.input[1]] for node in graph.nodes("QuantizeLinear")[1:3]))


def dropped_bias(graph):
    change(graph.named(".bias")[1], np.zeros_like)


def transposed_weight(graph):
    change(graph.named(".weight")[1], np.transpose)


def scales_on_the_wrong_axis(graph):
    (node,) = (node for node in graph.nodes("DequantizeLinear") if node.input[0] == graph.named(".weight")[1].name)
    del node.attribute[:]  # The default axis is 1.


def dropped_zero_point(graph):
    del graph.nodes("MatMulInteger")[0].input[2:]


FAULTS = [swapped_weight_scales, dropped_bias, transposed_weight]


@pytest.mark.parametrize(
    ("activations", "fault"),
    [("static", fault) for fault in (*FAULTS, swapped_activation_scales, scales_on_the_wrong_axis)]
    + [("dynamic", fault) for fault in (*FAULTS, dropped_zero_point)],
)
def test_a_planted_fault_is_caught_and_the_check_says_what_to_do(activations, fault):
    model, content = model_and_file(activations)
    assert all(check.passed for check in verify(content, model, X, UNPACKED))
    fault(graph := Graph(content))
    failed = [check for check in verify(graph.file.SerializeToString(), model, X, UNPACKED) if not check.passed]
    assert failed and all("error" in check.detail and "`weights_only`" in check.detail for check in failed)


def test_biases_that_are_rounded_to_integers_are_no_mismatch():
    model, ids = Net(lambda m, x: m.fc(m.table[x]), fc=nn.Linear(16, 8)), torch.arange(64)
    model.register_buffer("table", X.clone())
    # A bias is rounded to the product of the input's step and the weight's. These outliers make both coarse.
    model.table[:, 0], model.fc.weight.data[:, 0] = 100 * X[:, 0], 0
    model.table[:, 1], model.fc.weight.data[:, 1] = 0, 10
    compress.quantize(model, [ids], smooth=False, observer="minmax")
    *_, strict = verify(serialize(model, ids, UNPACKED, {}), model, ids, UNPACKED)
    assert strict.passed and "unrounded" in strict.name


def test_a_right_file_passes_where_torchs_own_rounding_happens_to_change_nothing():
    # All tokens together span 0 to 255, so torch rounds them exactly. The file takes the first token's range alone.
    model, ids = Net(lambda m, x: m.fc(m.table[x])[:, 0], fc=nn.Linear(16, 4)), torch.arange(48).view(8, 6)
    model.register_buffer("table", torch.randint(200, (48, 16)).float())
    model.table[1::6, 0] = 255
    compress.quantize(model, [ids], smooth=False)
    assert (
        1e-3 < relative_error(OnnxModel(compress.export(model, ids, "a.onnx")).outputs(ids), predict(model, ids)) < 0.01
    )


def test_a_gate_whose_learned_range_exceeds_one_is_exported_right():
    model = nn.Sequential(nn.Conv1d(16, 8, 1), nn.Hardsigmoid(), nn.Conv1d(8, 4, 1))
    compress.quantize(model, [x := 20 * X[..., None]])
    gate = next(each for each in quantizers_of(model).activations if each.useful == (0, 1))
    gate.log_scale.data += 0.1
    assert compress.export(model, x, "model.onnx").exists()


def test_a_left_padded_llama_exports_and_is_right_on_its_real_tokens():
    pytest.importorskip("transformers")
    model = from_config("LlamaForCausalLM", "Llama", **DECODER)().eval()
    inputs = {name: each.flip(1) for name, each in tokens(3, 12).items()}
    inputs["attention_mask"][-1, :-2] = 0
    (logits,), real = OnnxModel(compress.export(model, inputs, "model.onnx")).outputs(inputs), inputs["attention_mask"]
    assert relative_error([logits[real == 1]], [predict(model, inputs)[0][real == 1]]) < 1e-4


def test_missing_values_that_the_model_fills_in_are_calibrated_on():
    model, x = Net(lambda m, x: m.fc(x.where(~x.isnan(), 0.5)), fc=nn.Linear(16, 4)), X.where(X < 1, torch.nan)
    expected = predict(model, x)
    path = compress.export(compress.quantize(model, [x]), x, "model.onnx")
    assert relative_error(OnnxModel(path).outputs(x), expected) < 0.03


@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
def test_groups_export_for_runtimes_that_leave_their_inputs_in_float(target):
    model, x = nn.Sequential(nn.Linear(128, 16)), torch.randn(8, 128)
    path = compress.export(compress.quantize(model, [x], target=target, weight_bits=4, group_size=64), x, "model.onnx")
    assert relative_error(OnnxModel(path).outputs(x), predict(model, x)) < 1e-5


@pytest.mark.parametrize(("bits", "size"), [(4, 32), (8, 64)])
def test_tensorrt_refuses_groups_that_it_cannot_run(bits, size):
    with pytest.raises(compress.InputError, match="groups of 64 or 128 weights with at most 4 bits"):
        compress.quantize(nn.Sequential(nn.Linear(16, 4)), [X], target="tensorrt", weight_bits=bits, group_size=size)


def test_a_mixture_of_experts_is_told_the_setting_that_lets_it_export():
    pytest.importorskip("transformers")
    model = from_config("MixtralForCausalLM", "Mixtral", num_key_value_heads=2, **DECODER)().eval()
    with pytest.raises(compress.CompressError, match='experts_implementation="batched_mm"'):
        compress.export(model, tokens(2, 6), "model.onnx")
