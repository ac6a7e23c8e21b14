"""Transformers, embeddings, groups, transposed convolutions, recurrent layers and hard-swish, in their files."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import compress
from benchmarks.families import FAMILIES, tokens
from compress.core.layers import type_of
from compress.core.modules import predict, relative_error
from compress.exporting.runtime import OnnxModel, operator_counts
from compress.graph.costs import total_costs
from compress.graph.operation import Operation
from compress.quantization.quantized import quantizers_of
from tests.helpers import Net, conv, difference, enliven, head, unit
from tests.quantization.test_quantization import X, exported, quantized, residual_cnn

TEXT = [tokens(8, length) for length in (12, 9)]


def text_model(name="BERT"):
    pytest.importorskip("transformers")
    return FAMILIES[name].build().eval()


def file_error(path, model, inputs):
    return relative_error(OnnxModel(path).outputs(inputs), predict(model, inputs))


def test_a_classifier_has_one_projection_fused_attention_and_a_narrow_last_block():
    model = compress.quantize(text_model(), TEXT)
    path = compress.export(model, TEXT[0], "model.onnx", pack=False)
    counts, graph = operator_counts(path), onnx.load(path).graph
    assert sum(counts["integer"].values()) == 2 * 4 + 2 and counts["float"]["Attention"] == 2
    assert not {"MatMul", "Gemm", "Softmax", "Erf", "ReduceMean"} & counts["float"].keys()
    watched = onnx.load(path)
    products = [node.output[0] for node in graph.node if node.op_type == "MatMulInteger"][:8]
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    lengths = [output.shape[1] for output in OnnxModel(watched.SerializeToString()).outputs(TEXT[0])[1:]]
    assert lengths == [12] * 5 + [1] * 3
    alone = {name: values[-1:, :6] for name, values in TEXT[0].items()}
    assert relative_error([OnnxModel(path)(**alone)["logits"]], [OnnxModel(path)(**TEXT[0])["logits"][-1:]]) < 0.1
    assert model(**TEXT[0], labels=torch.ones(8, dtype=torch.long)).loss > 0, "its own code still takes any call"


def test_padding_enters_no_statistic():
    model, other = (
        text_model(),
        [batch | {"input_ids": batch["input_ids"].where(batch["attention_mask"] == 1, 7)} for batch in TEXT],
    )
    first, second = (compress.quantize(copy.deepcopy(model), data, activations="static") for data in (TEXT, other))
    assert all(
        torch.allclose(*pair, atol=1e-5)
        for pair in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


@pytest.mark.parametrize("activations", ["auto", "static"])
@pytest.mark.parametrize("shape", [(256, 32), (32, 8, 32)])
def test_an_outlier_channel_is_smoothed(activations, shape):
    model, x = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 16)), torch.randn(shape)
    assert (
        quantizers_of(compress.quantize(copy.deepcopy(model), [x], activations=activations)).layers[0].smoothing is None
    )
    model[0].weight.data[3] *= 100
    model[1].weight.data[:, 3] /= 100
    plain, smoothed = (
        compress.quantize(copy.deepcopy(model), [x], activations=activations, smooth=on) for on in (False, True)
    )
    assert file_error(compress.export(smoothed, x, "model.onnx"), model, x) < 0.03 and difference(plain, model, x) > 0.1
    compress.save(smoothed, x, "model.ckpt")
    assert difference(compress.load("model.ckpt", model), smoothed, x) == 0


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.embed(ids).tanh())


@pytest.mark.parametrize(
    ("keys", "bytes_per_weight"),
    [({}, 1.15), ({"embedding_bits": 4}, 0.65), ({"embedding_bits": 4, "group_size": 32}, 0.65)],
)
def test_a_tied_embedding_is_stored_once(keys, bytes_per_weight):
    model, ids = Tied(), torch.randint(1000, (4, 9))
    result = compress.quantize(copy.deepcopy(model), [ids], **keys)
    path = compress.export(result, ids, "model.onnx")
    assert path.stat().st_size < bytes_per_weight * 64_000 + 2000 and result.out.weight is result.embed.weight
    assert file_error(path, model, ids) < 0.15 and sum(operator_counts(path)["integer"].values()) == 1


def test_embeddings_may_stay_in_float():
    layers = quantizers_of(compress.quantize(text_model(), TEXT, embedding_bits=None)).layers
    assert {layer.operation.kind for layer in layers} == {"linear"}


@pytest.mark.parametrize("keys", [{}, {"weights_only": True}, {"symmetric_weights": False}], ids=str)
def test_groups_of_four_bits_run_as_one_operator_and_beat_one_scale(keys):
    model, x = nn.Sequential(nn.Linear(200, 64)), torch.randn(16, 20, 200)
    model[0].weight.data[:, :32] *= 8
    grouped, plain = (
        compress.quantize(copy.deepcopy(model), [x], weight_bits=4, group_size=size, **keys) for size in (32, None)
    )
    path = compress.export(grouped, x, "model.onnx")
    assert operator_counts(path)["integer"] == {"MatMulNBits": 1} and path.stat().st_size < 0.75 * 200 * 64
    assert file_error(path, model, x) < 0.8 * difference(plain, model, x)


def test_weights_alone_are_turned_into_floats_once_as_the_file_loads():
    path, tensors = exported(quantized(residual_cnn(), weights_only=True), pack=False)
    assert {tensor.dtype.name for tensor in tensors if tensor.ndim == 4 and tensor.shape[1] > 1} == {"int8"}
    assert operator_counts(path) == operator_counts(compress.export(residual_cnn(), X, "float.onnx"))
    assert "DequantizeLinear" not in {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": 1, "output_padding": 1}, {"groups": 2, "dilation": 2, "padding": 3}], ids=str
)
def test_a_transposed_convolution_is_stored_in_bytes(options):
    layer = nn.ConvTranspose2d(32, 32, 3, **options)
    operation = Operation.of(type_of(layer), layer.weight, lambda _, name, default: getattr(layer, name))
    products = (
        operation.patches(x := torch.randn(2, 32, 5, 5)) @ operation.matrix(operation.outputs_first(layer.weight)).mT
    )
    assert torch.allclose(
        products.transpose(0, 1).flatten(1) + layer.bias, layer(x).movedim(1, -1).flatten(0, 2), atol=1e-5
    )
    model = enliven(nn.Sequential(unit(3, 32), layer, nn.BatchNorm2d(32), nn.ReLU(), unit(32, 8), head(8)), X)
    path = exported(quantized(model))[0]
    assert (
        path.stat().st_size < 0.4 * compress.export(model, X, "float.onnx").stat().st_size
        and file_error(path, model, X) < 0.05
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_weights_are_counted_and_stored_in_bytes(kind):
    model, x = (
        Net(
            lambda m, x: m.fc(m.rnn(x)[0][:, -1]),
            rnn=kind(64, 64, batch_first=True, bidirectional=True),
            fc=nn.Linear(128, 3),
        ).eval(),
        torch.randn(8, 5, 64),
    )
    weights = 4 * 64 * 64 * (4 if kind is nn.LSTM else 3)
    assert (total_costs(model, x)["weights"], total_costs(model, x)["macs"]) == (weights + 384, 5 * weights + 384)
    path = compress.export(compress.quantize(copy.deepcopy(model), [x]), x, "model.onnx")
    assert path.stat().st_size < 1.25 * weights and file_error(path, model, x) < 0.03


@pytest.mark.parametrize("target", ["portable", "arm"])
@pytest.mark.long
def test_hard_swish_and_its_gate_run_in_integers(target):
    model = quantized(enliven(compress.models.build("mobilenet_v3_tiny"), X), target=target)
    path = exported(model)[0]
    assert not {"HardSigmoid", "HardSwish"} & operator_counts(path)["float"].keys()
    assert target == "arm" or operator_counts(path)["float"] == {}


def test_a_layer_that_is_left_in_float_stays_so_in_the_runtime():
    model = enliven(nn.Sequential(unit(3, 8), conv(8, 8), conv(8, 8), conv(8, 8), head(8)), X)
    counts = operator_counts(exported(quantized(model, exclude="1"))[0])
    assert counts["integer"]["QLinearConv"] == 3 and counts["float"] == {"Conv": 1}


def test_tensorrt_gets_a_residual_sum_that_it_can_fuse():
    graph = onnx.load(exported(quantized(residual_cnn(), target="tensorrt"))[0]).graph
    producers = {output: node.op_type for node in graph.node for output in node.output}
    (add,) = (node for node in graph.node if node.op_type == "Add")
    assert sorted(producers[name] for name in add.input) == ["Conv", "DequantizeLinear"]


@pytest.mark.parametrize("method", ["wrpn", "dorefa", "linear"])
def test_tensorrt_gets_no_zero_points_from_fake_quantization(method):
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].weight.data = torch.rand(8, 8) * 1.5
    keys = {"optimizer": torch.optim.SGD(model.parameters()), "epochs": 1, "steps_per_epoch": 1, "target": "tensorrt"}
    with pytest.raises(compress.InputError, match="symmetric grids only"):
        compress.Scheduler(
            model,
            {"policies": [{"fake_quantize": {"method": "linear", "weight_bits": 8, "weight_grid": "asymmetric"}}]},
            **keys,
        )
    compress.Scheduler(model, {"policies": [{"fake_quantize": {"method": method, "weight_bits": 8}}]}, **keys)
    tensors = exported(model, torch.randn(2, 8))[1]
    assert not any(tensor.any() for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim < 2)


@pytest.mark.parametrize("keys", [{}, {"weight_bits": 4, "group_size": 16, "embedding_bits": 4}], ids=str)
def test_a_transformer_trains_through_its_quantizers(keys):
    model = text_model("GPT-2").train()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = {"policies": [{"quantize": {"method": "qat"} | keys}]}
    scheduler, losses = compress.Scheduler(model, schedule, optimizer, epochs=1, steps_per_epoch=8, data=TEXT), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(**TEXT[0], labels=TEXT[0]["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
        scheduler.step()
    assert (
        losses[-1] < 0.7 * losses[0] and file_error(compress.export(model, TEXT[0], "model.onnx"), model, TEXT[1]) < 0.1
    )


@pytest.mark.parametrize("outlier", [1, 300])
def test_only_an_activation_that_bytes_cannot_hold_stays_in_float(outlier):
    layers = [nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.SiLU()]
    model, x = (
        nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.SiLU(), nn.Conv2d(8, 4, 1)).eval(),
        torch.randn(16, 3, 12, 12),
    )
    with torch.no_grad():
        model[0].weight[0] *= outlier
        model[2].weight[0] /= outlier
    expected = model(x)
    compress.quantize(model, [x])
    in_float = [layer.name for layer in quantizers_of(model).layers if layer.source is None]
    assert in_float == ([] if outlier == 1 else ["0", "2"])
    assert ((model(x) - expected).square().mean().sqrt() / expected.std((0, 2, 3)).mean()) < 0.25
