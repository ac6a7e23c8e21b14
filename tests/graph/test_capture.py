"""Trees of inputs, guards, writes in place, hooks and odd names, through quantizing and export."""

import copy
from collections import OrderedDict

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compress
from compress.core.modules import predict, relative_error
from compress.exporting.runtime import OnnxModel
from compress.graph.capture import capture, opaque_modules
from compress.quantization.quantized import quantizers_of
from tests.helpers import Net, check_thinning, conv, difference, enliven, head, images, small_cnn, unit


def check_quantizing(model, example, data=None, tolerance=0.06):
    """The quantized model and its file stay close to the original. Returns the first."""
    data = images(64) if data is None else data
    result = compress.quantize(copy.deepcopy(model.eval()), [(data,)])
    path = compress.export(result, example, "model.onnx")
    assert difference(result, model, data) < tolerance
    assert relative_error(OnnxModel(path).outputs(data), predict(model, data)) < tolerance
    return result


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.fc = nn.Embedding(20, 8), nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, ids, mask, scale=1.0):
        pooled = (self.hidden(self.embed(ids)).relu() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return OrderedDict(logits=self.fc(pooled) * scale, size=pooled.norm(dim=1))


def test_a_model_keeps_its_call_and_its_file_has_the_names():
    model, ids, mask = Pooled(), torch.randint(20, (32, 6)), torch.ones(32, 6)
    compress.quantize(model, [((ids, mask),)], activations="static")
    assert type(model(ids, mask=mask)) is OrderedDict and torch.equal(
        model(ids, mask, 1.0)["size"], model(mask=mask, ids=ids)["size"]
    )
    with pytest.raises(compress.InputError, match=r"traced for the call \(ids=a tensor, mask=a tensor\)"):
        model(ids, mask, scale=2.0)
    graph = onnx.load(compress.export(model, (ids[:1, :1], mask[:1, :1]), "model.onnx")).graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["ids", "mask", "logits", "size"]
    kind = graph.input[0].type.tensor_type
    assert kind.elem_type == onnx.TensorProto.INT64 and [dim.dim_param for dim in kind.shape.dim] == ["batch", "length"]


def test_several_inputs_written_as_inputs_and_targets_are_explained():
    with pytest.raises(compress.InputError, match=r"missing a required argument: 'mask'.*\(\(a, b\),\)"):
        compress.quantize(Pooled(), [(torch.randint(20, (4, 6)), torch.ones(4, 6))])


def test_further_axes_can_be_freed():
    model = small_cnn().eval()
    path, larger = compress.export(model, images(), "model.onnx", free_axes={"input": [2, 3]}), images(2, 21)
    assert relative_error([OnnxModel(path)(larger)], predict(model, larger)) < 1e-4
    with pytest.raises(compress.InputError, match=r"free_axes\.x: the model has no such input"):
        compress.export(model, images(), "model.onnx", free_axes={"x": [2]})


def test_an_input_that_would_take_another_branch_is_refused():
    model = Net(lambda m, x: m.a(x if x.shape[2] > 6 else 2 * x), a=small_cnn())
    result = check_quantizing(model, images())
    assert difference(result, model, images(4, 9)) < 0.1
    with pytest.raises(compress.InputError, match=r"x\.shape\[2\] > 6"):
        result(images(4, 5))


def test_a_guard_on_a_width_follows_thinning_and_loading():
    def forward(m, x):
        y = m.a(x)
        assert y.shape[1] == 8
        return m.fc(y.view(x.size(0), 512))

    def build():
        return Net(forward, a=conv(3, 8), fc=nn.Linear(512, 5))

    compress.save(thinned := check_thinning(build(), images()), images(), "model.ckpt")
    assert difference(compress.load("model.ckpt", build()), thinned, images(7)) == 0


def unassigned(m, x):
    y = m.b(skip := m.a(x))
    y.add_(skip)
    y.relu_()
    return m.fc(F.max_pool2d(y, 4).flatten(1))


def assigned_slice(m, x):
    y = m.b(m.a(x))
    y[:, :2] = y[:, :2].sigmoid() * 3
    return m.fc(F.max_pool2d(y, 4).flatten(1))


def through_a_view(m, x):
    y = m.b(m.a(x))
    y.flatten(2).mul_(-2)
    return m.fc(F.max_pool2d(y, 4).flatten(1))


def under_another_name(m, x):
    y = other = m.a(x)
    y += m.b(y)
    return m.fc(F.max_pool2d(other, 4).flatten(1))


@pytest.mark.parametrize("forward", [unassigned, assigned_slice, through_a_view, under_another_name])
def test_writes_in_place_are_followed_even_from_an_example_of_zeros(forward):
    model = Net(forward, a=conv(3, 8), b=conv(8, 8), fc=nn.Linear(32, 5))
    assert quantizers_of(check_quantizing(model, torch.zeros(1, 3, 8, 8))).placement["layers"]["b"]["result"]


def normalize(module, inputs):
    return (inputs[0] * 3 - 1,)


def double(module, inputs, output):
    output.mul_(2)


@pytest.mark.parametrize("path", ["", "0", "0.0", "0.1", "1.2"])
@pytest.mark.parametrize("hook", [normalize, double])
def test_a_hook_keeps_its_place_and_effect(hook, path):
    module = (model := enliven(small_cnn(), images())).get_submodule(path)
    (module.register_forward_pre_hook if hook is normalize else module.register_forward_hook)(hook)
    assert len(quantizers_of(check_quantizing(model, images())).layers) == 3


def test_hooks_that_are_added_later_are_called_or_refused_by_name():
    model, seen = compress.quantize(enliven(small_cnn(), images()), [x := images(16)]), []
    unhooked, expected = predict(model, x), predict(model, x / 4)
    model[0].register_forward_pre_hook(lambda _, inputs: inputs[0] / 4)
    model[1].register_forward_hook(lambda _, inputs, output: seen.append((inputs[0].shape[1], output.shape[1])))
    assert relative_error(predict(model, x), expected) < relative_error(unhooked, expected) / 5 and seen == [(8, 16)]
    model[0][1].register_forward_pre_hook(normalize)
    with pytest.raises(compress.InputError, match=r"0\.1 has a hook"):
        model(x)


def test_a_users_names_never_become_code():
    model = nn.Sequential(OrderedDict([('a"b', unit(3, 8)), ("class", nn.MaxPool2d(2)), ("x); (y", head(8))]))
    check_quantizing(enliven(model, images()), images())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_are_quantized_in_float32(dtype, caplog):
    model, x = enliven(small_cnn(), images()).to(dtype), images(32).to(dtype)
    result = compress.quantize(copy.deepcopy(model), [x])
    compress.save(result, x, "model.ckpt")
    assert difference(result, model, x) < 0.06 and "to float32" in caplog.text and compress.export(result, x, "a.onnx")
    assert difference(compress.load("model.ckpt", small_cnn().to(dtype)), result, x) == 0


def test_blocks_that_fail_alike_are_found_without_a_trace_of_the_model_for_each():
    class Checked(nn.Module):
        def __init__(self, checks):
            super().__init__()
            self.layer, self.checks = nn.Linear(4, 4), checks

        def forward(self, x):
            return x if self.checks and not x.isfinite().all() else self.layer(x)

    class Stack(nn.Module):
        passes = 0

        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(Checked(checks=number != 3) for number in range(12)))

        def forward(self, x):
            Stack.passes += 1
            return self.blocks(x)

    graphs = capture(Stack(), torch.randn(2, 4))
    assert set(opaque_modules(graphs)) == {f"blocks.{number}" for number in range(12) if number != 3}
    assert Stack.passes <= 4
