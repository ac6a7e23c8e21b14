"""Stand-ins for a machine's timings, and a model that is easy to prune."""

import onnx
from torch import nn


def latencies_by_size(_, *paths):
    """A file takes as long as its weights are large, so that no test depends on a clock."""
    return [sum(len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer) / 1e4 for path in paths]


def redundant():
    """Half of its hidden units are twins of the others, so they can go at no cost."""
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))
    model[0].weight.data[128:], model[0].bias.data[128:] = model[0].weight.data[:128], model[0].bias.data[:128]
    return model.eval()
