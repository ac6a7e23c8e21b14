"""Filter pruning of models whose outputs depend on their own forward hooks."""

import pytest
from torch import nn

import compress
from benchmarks.families import FAMILIES
from compress.core.modules import copy_model, predict, relative_error
from compress.core.samples import Samples
from compress.epoch_policies.activity import Activity
from tests.helpers import conv, head, images, parameter_count, small_cnn


def test_segformer_collects_its_hidden_states_in_the_trial():
    model, example = FAMILIES["SegFormer"].build().eval(), FAMILIES["SegFormer"].inputs(2, 0)
    size = parameter_count(model)
    masked = predict(compress.prune(model, example, pattern="filter", sparsity=0.5), example)
    assert relative_error(predict(compress.thin(model, example), example), masked) < 1e-4
    assert parameter_count(model) < 0.9 * size


class CollectsFeatures(nn.Module):
    def __init__(self, through_closure):
        super().__init__()
        self.body = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 8), nn.ReLU(), conv(8, 8))
        self.head, self.features = head(8), []
        self.body[4].register_forward_hook((lambda *args: self.collect(*args)) if through_closure else self.collect)

    def collect(self, module, inputs, output):
        self.features.append(output)

    def forward(self, x):
        self.body(x)
        return self.head(self.features.pop())


def test_a_model_may_collect_features_with_a_hook_of_its_own():
    model = compress.prune(CollectsFeatures(through_closure=False), images(), pattern="filter", sparsity=0.5)
    assert model.body[0].weight.flatten(1).any(1).sum() == 4 and model.features == []


def test_a_hook_that_no_copy_can_follow_is_explained():
    with pytest.raises(compress.InputError, match="Make it a method"):
        compress.prune(CollectsFeatures(through_closure=True), images(), pattern="filter", sparsity=0.5)


def test_a_copy_of_the_model_does_not_feed_a_mask_policys_statistics():
    model = small_cnn()
    activity = Activity(Samples(model, images()), ["0.0.weight"], "apoz")
    copy_model(model)(images())
    assert not activity.totals
    model(images())
    assert activity.scores("0.0.weight", 8).shape == (8,)
