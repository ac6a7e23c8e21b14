"""ONNX Runtime's CPU kernels compute float16 in float32, so ONNX's own evaluator shows what a GPU would give."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import compress
from compress.exporting.float16 import KEPT_KEY
from compress.exporting.runtime import OnnxModel
from tests.helpers import Net, images, small_cnn, tiny_recipe
from tests.texts import save_bert


def in_float16(path, **inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(str(path)).run(None, {name: each.numpy() for name, each in inputs.items()})[0]


def error(found, wanted):
    return float(np.abs(found - wanted.detach().numpy()).max() / wanted.detach().abs().max())


def test_the_file_is_half_as_large_and_keeps_its_float32_ports():
    model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8)).eval(), torch.randn(4, 64)
    whole, half = (compress.export(model, x, f"{each}.onnx", precision=each) for each in ("float32", "float16"))
    graph = onnx.load(half).graph
    onnx.checker.check_model(half, full_check=True)
    assert half.stat().st_size < 0.53 * whole.stat().st_size
    assert [(each.name, each.type.tensor_type.elem_type) for each in (*graph.input, *graph.output)] == [
        ("input", onnx.TensorProto.FLOAT),
        ("output", onnx.TensorProto.FLOAT),
    ]
    assert sum(node.op_type == "Cast" for node in graph.node) == 2
    assert 0 < error(in_float16(half, input=x), model(x)) < 3e-3


def test_operators_that_overflow_on_the_calibration_data_stay_in_float32():
    def forward(model, x):
        hidden = model.first(x)
        return model.last(hidden * torch.rsqrt(hidden.square().mean(1, keepdim=True) + 1e-12))

    model = Net(forward, first=nn.Linear(8, 16, bias=False), last=nn.Linear(16, 4)).eval()
    small, large = torch.randn(4, 8), torch.cat([900 * torch.randn(4, 8), torch.zeros(1, 8)])
    unaware = compress.export(model, small, "unaware.onnx", precision="float16")
    aware = compress.export(model, small, "aware.onnx", precision="float16", data=[large])
    assert not error(in_float16(unaware, input=large), model(large)) < 0.1
    assert error(in_float16(aware, input=large), model(large)) < 5e-3
    assert OnnxModel(aware).metadata(KEPT_KEY) and not {"Gemm", "MatMul"} & OnnxModel(aware).metadata(KEPT_KEY).keys()


def test_a_mask_works_though_calibration_had_no_padding():
    model, tokens = save_bert("bert", "BertModel"), torch.randint(5, 12, (3, 9))
    whole = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    padded = whole | {"attention_mask": (torch.arange(9) < torch.tensor([[9], [4], [1]])).long()}
    path = compress.export(model, whole, "model.onnx", precision="float16")
    assert error(in_float16(path, **padded), model(**padded)[0]) < 1e-2


def test_sparse_weights_are_packed_in_float16():
    model, x = compress.prune(nn.Sequential(nn.Linear(256, 256)).eval(), sparsity=0.9), torch.randn(4, 256)
    assert compress.export(model, x, "model.onnx", precision="float16").stat().st_size < 0.1 * 4 * 256 * 256


def test_integers_and_float16_are_refused_together():
    with pytest.raises(compress.InputError, match="precision: float16 is for a model that is not quantized"):
        compress.export(compress.quantize(small_cnn().eval(), [images()]), images(), "model.onnx", precision="float16")
    with pytest.raises(compress.InputError, match="precision: float16 is for a model that is not quantized"):
        compress.run(tiny_recipe({"quantize": {}}, export={"precision": "float16"}))


def test_optimize_keeps_float16_whatever_its_speed_on_a_cpu(no_page):
    model, batches = nn.Sequential(nn.Linear(64, 8)).eval(), torch.randn(200, 64).split(50)
    report = compress.optimize(model, batches, answer="class", out="run", overrides={"export.precision": "float16"})
    assert [each["name"] for each in report["candidates"] if each["chosen"]] == ["float16"]
    assert OnnxModel(Path("run/baseline.onnx")).metadata(KEPT_KEY) is None
    assert OnnxModel(Path("run/deploy/onnx/model.onnx")).metadata(KEPT_KEY) == {}
    assert "faster" not in report["headline"] and "slower" not in report["headline"] + str(report["warnings"])
