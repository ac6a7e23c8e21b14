"""Models with several outputs, and outputs that are probabilities."""

import pytest
import torch
from torch import nn

import compress
from compress.answers.inference import settle_answer
from compress.core.answer import AnswerContext, Examples


class TwoHeads(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = nn.Linear(16, first), nn.Linear(16, second)

    def forward(self, x):
        return {"first": self.first(x), "second": self.second(x)}


@pytest.mark.parametrize(
    ("widths", "targets", "output"),
    [
        ((32, 5), torch.arange(20) % 5, "second"),
        ((5, 32), torch.arange(20) % 5, "first"),
        ((2, 8), torch.arange(20) % 8, "second"),
        ((5, 5), torch.arange(20) % 5, "first"),
        ((32, 3), torch.linspace(0, 9, 60).view(20, 3), "second"),
    ],
)
def test_the_output_that_fits_the_targets_is_judged(widths, targets, output):
    answer = settle_answer(None, AnswerContext(), TwoHeads(*widths), Examples(torch.randn(20, 16), targets))
    assert answer.output_name(["first", "second"]) == output


def test_damage_to_an_output_that_is_not_judged_is_named(no_page):
    model, x = TwoHeads(2, 64).eval(), torch.randn(600, 16)
    report = compress.optimize(model, [(x, model(x)["first"].argmax(1))], max_bytes=2000, out="fast")
    assert any("the output 'first' alone" in each and "'second' changes" in each for each in report["warnings"])


def test_a_confident_sigmoid_is_no_mismatch_with_its_file(no_page):
    model, x = nn.Sequential(nn.Linear(16, 3), nn.Sigmoid()).eval(), torch.randn(600, 16)
    model[0].weight.data *= 10
    report = compress.optimize(model, [(x, (model(x) > 0.5).float())], speedup=0.01, out="fast")
    assert report["answer"] == "labels" and report["baseline"]["metric"] == pytest.approx(100, abs=0.5)
