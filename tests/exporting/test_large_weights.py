"""After quantizing, each large weight is small in the file, or a warning names it."""

import copy
import functools
import gc

import pytest
import torch
from onnx_ir.passes import common
from torch import nn

import compress
from compress.core.modules import predict, relative_error
from compress.exporting.runtime import OnnxModel, operator_counts
from tests.helpers import Net, difference, parameter_count, train_with, unit

X = torch.randn(8, 6, 64, generator=torch.Generator().manual_seed(0))
PADDING = torch.arange(6) >= torch.tensor([6, 5, 4, 3, 6, 2, 6, 4])[:, None]


class Encoder(nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.encoder, self.fc = nn.TransformerEncoder(layer, 1, nn.LayerNorm(64)), nn.Linear(64, 3)
        self.causal = causal

    def forward(self, x, padding_mask):
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1) if self.causal else None
        tokens = self.encoder(x, future, padding_mask)
        return self.fc(tokens), tokens.mean(1)


@pytest.mark.parametrize("causal", [False, True])
def test_a_padded_encoder_exports_in_float_with_torchs_own_values(causal):
    model = Encoder(causal).eval()
    file = OnnxModel(compress.export(model, (X, PADDING), "model.onnx"))
    for padding in (PADDING, PADDING & (torch.arange(6) < 5)):
        assert relative_error(file.outputs((X, padding)), predict(model, (X, padding))) < 1e-5


@pytest.mark.parametrize(("kind", "activations"), [("inside", "dynamic"), ("causal", "static"), ("bare", "dynamic")])
def test_a_padded_encoder_is_quantized(kind, activations, caplog):
    model, inputs = Encoder(kind == "causal").eval(), (X, PADDING)
    if kind == "bare":
        model, inputs = model.encoder, {"src": X, "src_key_padding_mask": PADDING}
    result = compress.quantize(copy.deepcopy(model), [(inputs,)], activations=activations)
    path = compress.export(result, inputs, "model.onnx")
    assert path.stat().st_size < 1.5 * parameter_count(model) and "stay in float" not in caplog.text
    assert 0 < difference(result, model, inputs) < 0.05


def test_a_padded_encoder_thins():
    model = compress.prune(Encoder().eval(), (X, PADDING), pattern="filter", sparsity=0.5)
    thinned = compress.thin(copy.deepcopy(model), (X, PADDING))
    assert thinned.encoder.layers[0].self_attn.num_heads == 2 and difference(thinned, model, (X, PADDING)) < 1e-5


def repeated():
    return Net(lambda m, x: m.fc(m.fc(m.fc(x).tanh()).tanh()), fc=nn.Linear(64, 64)).eval()


@pytest.mark.parametrize("keys", [{}, {"activations": "static"}, {"method": "qat"}], ids=str)
def test_a_shared_layer_is_stored_once(keys, caplog):
    model = repeated()
    if "method" in keys:
        optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
        schedule = {"policies": [{"quantize": keys | {"range_lr": 0.05}}]}
        scheduler = compress.Scheduler(model, schedule, optimizer, epochs=1, steps_per_epoch=4, data=[X])
        train_with(scheduler, model, optimizer, 4, X)
    else:
        compress.quantize(model, [X], **keys)
    assert compress.export(model, X, "model.onnx").stat().st_size < 1.9 * 64 * 64 and "WARNING" not in caplog.text


def test_integers_that_are_stored_again_are_named(monkeypatch, caplog):
    monkeypatch.setattr("onnx_ir.passes.common.DeduplicateHashedInitializersPass", common.NameFixPass)
    compress.export(compress.quantize(repeated(), [X]), X, "model.onnx")
    assert "more than once: fc." in caplog.text


def wrap_in_a_closure(model):
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: inner(x))


def wrap_through_a_global(model):
    exec("model.forward = lambda x: type(model).forward(model, x)", {"model": model})


def wrap_a_child(model):
    model[0].forward = functools.partial(lambda x, scale, inner=model[0].forward: inner(x) * scale, scale=2)


@pytest.mark.parametrize("wrap", [wrap_in_a_closure, wrap_through_a_global, wrap_a_child])
def test_a_forward_that_was_replaced_on_the_instance_exports_integers(wrap, caplog):
    wrap(model := nn.Sequential(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), nn.Linear(64, 64)))
    expected = predict(model, X)
    path = compress.export(compress.quantize(model, [X]), X, "model.onnx")
    assert sum(operator_counts(path)["integer"].values()) == 2 and "WARNING" not in caplog.text
    assert relative_error(OnnxModel(path).outputs(X), expected) < 0.05


def test_weights_that_stay_in_float_are_named_whatever_the_cause(caplog):
    def forward(m, x):
        y = m.attention(x, x.flip(1), x.flip(1))[0] @ m.matrix
        return m.small(m.sparse(y)), m.folded(x.reshape(-1, 24, 4, 4))

    layers = {"attention": nn.MultiheadAttention(64, 4, batch_first=True), "matrix": nn.Parameter(torch.randn(64, 48))}
    model = Net(forward, **layers, sparse=nn.Linear(48, 200), small=nn.Linear(200, 64), folded=unit(24, 8)).eval()
    compress.prune(model, sparsity=0.7, targets="sparse")
    compress.export(compress.quantize(model, [X], exclude=["sparse", "folded.0"]), X, "model.onnx")
    named = caplog.text.partition("of the file: ")[2].partition(". ")[0].split(", ")
    assert set(named) == {"attention.in_proj_weight", "attention.out_proj", "matrix", "sparse", "folded.0"}


def test_a_file_of_the_simulation_is_noticed(monkeypatch, caplog):
    monkeypatch.setattr("compress.exporting.writer.use_onnx_operators", lambda *_: None)
    compress.export(compress.quantize(nn.Sequential(nn.Linear(64, 32)), [X], weights_only=True), X, "model.onnx")
    assert "stay in float" in caplog.text and "of the file: 0." in caplog.text


def test_no_weights_outlive_an_export():
    def live_weights():
        gc.collect()
        return sum(type(each) in (torch.Tensor, nn.Parameter) and 77 in each.shape for each in gc.get_objects())

    before = live_weights()
    compress.export(nn.Sequential(nn.Linear(64, 77), nn.ReLU(), nn.Linear(77, 3)), X, "model.onnx")
    assert live_weights() == before
