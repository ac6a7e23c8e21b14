"""Small ONNX files in the styles of real exporters."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn
from torch.nn import functional as F

from compress.core.inputs import tensors_in


def exported(model, inputs, path="model.onnx", opset=13, names=("x",), outputs=("y",), free=None, metadata=None):
    """Write a file with torch's old exporter, which most files in the wild come from."""
    with warnings.catch_warnings(action="ignore"):
        keys = {"input_names": list(names), "output_names": list(outputs), "dynamic_axes": free}
        torch.onnx.export(model.eval(), inputs, path, opset_version=opset, dynamo=False, **keys)
    proto = onnx.load(path)
    onnx.helper.set_model_props(proto, metadata or {})
    onnx.save(proto, path)
    return Path(path)


def parsed(text, path="model.onnx", opset=17, **weights):
    """Write a graph from ONNX's text format. Each weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]> {text}')
    random = np.random.default_rng(0)
    for name, given in weights.items():
        values = given if isinstance(given, np.ndarray) else random.normal(0, 0.2, given).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return Path(path)


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_matches(outputs, path, *inputs, tolerance=1e-4):
    found = outputs if isinstance(outputs, list) else [each.detach().numpy() for each in tensors_in(outputs)]
    for ours, theirs in zip(found, run(path, *inputs), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max(initial=0))


def interface(path):
    model = onnx.load(path, load_external_data=False)
    stored = {each.name for each in model.graph.initializer}
    ports = [each for each in (*model.graph.input, *model.graph.output) if each.name not in stored]
    return list(map(onnx.helper.printable_value_info, ports))


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x):
        return F.relu(x + 0.3 * self.conv2(F.silu(self.conv1(x))))


class Convolutional(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16)
        self.blocks, self.head = nn.Sequential(Residual(16), Residual(16)), nn.Linear(16, classes)

    def forward(self, x):
        x = self.blocks(F.hardswish(self.norm(self.stem(x))))
        x = F.interpolate(F.max_pool2d(x, 2), scale_factor=2.0)
        return self.head(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))


class Encoder(nn.Module):
    """Has attention as BERT or as DistilBERT spells it, and reads its first token."""

    def __init__(self, style="adds", vocabulary=50):
        super().__init__()
        self.style, self.words = style, nn.Embedding(vocabulary, 32)
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.norm, self.up, self.down, self.head = (
            nn.LayerNorm(32),
            nn.Linear(32, 64),
            nn.Linear(64, 32),
            nn.Linear(32, 2),
        )
        nn.init.normal_(self.norm.weight, 1, 0.1)

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids)
        batch, length = input_ids.shape
        q, k, v = (layer(x).view(batch, length, 4, 8).transpose(1, 2) for layer in (self.query, self.key, self.value))
        mask = attention_mask[:, None, None, :]
        if self.style == "adds":
            mixed = (q @ k.transpose(2, 3) / 8**0.5 + (1.0 - mask) * -10000.0).softmax(-1) @ v
        elif self.style == "fills":
            scores = (q / 8**0.5) @ k.transpose(2, 3)
            mixed = scores.masked_fill((mask == 0).expand_as(scores), -3e38).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask.bool())
        x = self.norm(x + self.out(mixed.transpose(1, 2).reshape(batch, length, 32)))
        return self.head((x + self.down(F.gelu(self.up(x))))[:, 0])


def tokens(batch=3, length=7):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length // 2 :] = 0
    return torch.randint(50, (batch, length)), mask


def encoder_file(path="model.onnx", style="adds", opset=11, vocabulary=50, length=None):
    names = "input_ids", "attention_mask"
    free = {name: {0: "batch"} | ({} if length else {1: "tokens"}) for name in names} | {"logits": {0: "batch"}}
    return exported(Encoder(style, vocabulary), tokens(3, length or 7), path, opset, names, ["logits"], free)


NHWC = """net (float[N, 16, 16, 3] picture) => (float[N, 4] scores) {
    first = Transpose<perm = [0, 3, 1, 2]>(picture)
    a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(first, w1)
    scaled = Mul(a, gain)
    shifted = Add(scaled, offset)
    low = Constant<value = float {0}>()
    high = Constant<value = float {6}>()
    b = Clip(shifted, low, high)
    c = Conv<pads = [0, 0, 1, 1], strides = [2, 2]>(b, w2)
    last = Transpose<perm = [0, 2, 3, 1]>(c)
    pooled = ReduceMean<axes = [1, 2], keepdims = 0>(last)
    product = MatMul(pooled, w3)
    logits = Add(product, bias)
    scores = Softmax(logits)
}"""
NHWC_WEIGHTS = {"w1": (16, 3, 3, 3), "gain": (1, 16, 1, 1), "offset": (1, 16, 1, 1), "w2": (32, 16, 3, 3)}
NHWC_WEIGHTS |= {"w3": (32, 4), "bias": (4,)}

STATEFUL = """
vad (float[B, 64] audio, float[2, B, 32] state, int64 rate) => (float[B, 32] output, float[2, B, 32] next) {
    usual = Constant<value = int64 {16000}>()
    is_usual = Equal(rate, usual)
    output = If(is_usual) <
        then_branch = wide () => (float[B, 32] a) { a = MatMul(audio, w1) },
        else_branch = narrow () => (float[B, 32] b) { b = MatMul(audio, w2) }>
    summed = Add(state, output)
    next = Tanh(summed)
}"""
STATEFUL_WEIGHTS = {"w1": (64, 32), "w2": (64, 32)}
