"""Batch norm folding."""

import torch
from torch import nn

from compress.graph.capture import capture
from compress.graph.folding import gain_of_norm
from compress.graph.operators import operator_of


def test_a_norms_gain_is_its_slope_under_its_own_eps():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, eps=0.5)).eval(), torch.randn(2, 3, 5, 5)
    nn.init.normal_(model[1].weight)
    [norm] = [node for node in capture(model, x)["eval"].nodes if operator_of(node, model).kind == "batch_norm"]
    slope = model[1](torch.ones(1, 4, 1, 1)) - model[1](torch.zeros(1, 4, 1, 1))
    torch.testing.assert_close(gain_of_norm(norm, model), slope.flatten())
