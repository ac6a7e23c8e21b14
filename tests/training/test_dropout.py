"""`train.dropout: false` reaches dropout that a model calls as a function."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers import fit, same_state, tiny_recipe

DROPOUTS = {
    "dropout": lambda x, rate: F.dropout(x, rate, True),
    "channels": lambda x, rate: F.dropout1d(x, p=rate),
    "alpha": lambda x, rate: F.alpha_dropout(x, rate, training=True),
    "torch": lambda x, rate: torch.dropout(x, rate, True),
    "attention": lambda x, rate: F.scaled_dot_product_attention(x, x, x, dropout_p=rate),
    "attention, by position": lambda x, rate: F.scaled_dot_product_attention(x, x, x, None, rate),
    "recomputed": lambda x, rate: checkpoint(lambda y: F.dropout(y, rate).square(), x, use_reentrant=False),
}


class Dropping(nn.Module):
    def __init__(self, kind, rate):
        super().__init__()
        self.kind, self.rate = kind, rate
        self.rows, self.classifier = nn.Linear(28, 4), nn.Linear(112, 10)

    def forward(self, x):
        x = DROPOUTS[self.kind](self.rows(x[:, 0]), self.rate if self.training else 0.0)
        return self.classifier(x.flatten(1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [*((kind, {}) for kind in DROPOUTS), ("dropout", {"activation_checkpointing": 2, "precision": "fp16"})],
)
def test_without_dropout_a_model_trains_as_if_its_rate_were_zero(kind, settings, monkeypatch):
    monkeypatch.setattr("compress.pipeline.running.require_exportable", lambda *_: None)

    def trained(rate, dropout):
        model = {"name": f"{__file__}:Dropping", "args": {"kind": kind, "rate": rate}}
        return fit(tiny_recipe(model=model, train={"epochs": 1, "dropout": dropout} | settings)).model.state_dict()

    expected = trained(0.0, True)
    assert same_state(trained(0.5, False), expected)
    assert not same_state(trained(0.5, True), expected)
