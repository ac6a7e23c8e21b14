import copy

import pytest
import torch
from torch import nn

import compress
from compress.core.modules import Bypass
from compress.core.state import state_of
from compress.exporting.runtime import OnnxModel
from compress.graph.costs import model_sparsity
from compress.pruning.blocks import residual_blocks
from tests.helpers import difference, images, parameter_count, small_cnn
from tests.texts import save_bert


def resnet():
    return compress.models.build("resnet20_cifar", width=4).eval()


def apply(model, example, *policies):
    optimizer, schedule = torch.optim.SGD(model.parameters(), 0.1), {"policies": list(policies)}
    compress.Scheduler(model, schedule, optimizer, epochs=0, steps_per_epoch=1, example=example, data=[example])


def test_a_bypassed_model_computes_the_rest_and_is_saved_loaded_and_exported():
    expected, x = copy.deepcopy(model := resnet()), images()
    expected.layer1[1] = expected.layer3[1] = expected.layer3[2] = nn.Identity()
    apply(model, x, {"bypass": {"targets": ["layer1.1", "layer3.*"]}})  # layer3.0 changes the shape, and stays
    assert difference(model, expected, x) == 0 and parameter_count(model) == parameter_count(expected)
    assert float(state_of(model).masks.sparsity) == pytest.approx(model_sparsity(model)) and model_sparsity(model) > 0.5
    compress.prune(model, x, pattern="filter", sparsity=0.5)
    compress.thin(model, x)
    compress.save(model, x, "model.ckpt")
    assert difference(compress.load("model.ckpt", resnet()), model, x) == 0
    with pytest.raises(compress.InputError, match="bypassed is not in this model"):
        compress.load("model.ckpt", small_cnn())


def test_a_transformer_loses_a_layer_and_keeps_its_masks():
    model = save_bert("bert", num_hidden_layers=2)
    x = {"input_ids": torch.randint(5, 13, (4, 6)), "attention_mask": torch.ones(4, 6, dtype=torch.int64).tril(2)}
    del (expected := copy.deepcopy(model)).bert.encoder.layer[0]
    apply(model, x, {"bypass": {"targets": "*.layer.0"}})
    compress.export(model, x, "model.onnx")
    assert torch.allclose(OnnxModel("model.onnx")(**x)["logits"], expected(**x).logits, atol=1e-4)


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ([{"bypass": {"targets": "layer2.0"}}], "keeps its input's shape"),
        ([{"bypass": {"targets": "layer1.1"}, "start": 1}], "acts before the first step"),
        ([{"prune": {"sparsity": 0.5}}, {"bypass": {"targets": "layer1.1"}}], "Put it first"),
        ([{"bypass": {"targets": "layer1.1"}}, {"prune": {"sparsity": 0.5, "targets": "layer1.1"}}], "layer1.1"),
    ],
)
def test_a_refusal_leaves_the_model_whole(policies, message):
    with pytest.raises(compress.InputError, match=message):
        apply(model := resnet(), images(), *policies)
    assert not any(isinstance(module, Bypass) for module in model.modules())


def test_only_blocks_with_a_shortcut_are_offered_to_a_search():
    blocks = [f"layer{stage}.{index}" for stage in (1, 2, 3) for index in range(stage > 1, 3)]
    assert residual_blocks(resnet(), images(4, 16)) == blocks
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64)) for _ in range(3)))
    assert residual_blocks(plain, torch.randn(8, 64)) == []
