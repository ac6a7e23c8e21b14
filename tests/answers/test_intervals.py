"""A 95% interval covers the true drop in at least 93% of samples of 200 examples."""

import math

import pytest
import torch
from torch.nn import functional as F

from compress.answers import bootstrap
from compress.answers.bootstrap import paired_interval
from compress.answers.catalog import build_answer
from compress.answers.evaluation import Evaluation
from compress.core.answer import AnswerContext, Examples
from compress.core.statistics import Statistics

SIZE = 200


@pytest.fixture(autouse=True)
def _fewer_resamples(monkeypatch):
    """Fewer resamples make an interval noisier, so this only makes the bar harder to meet."""
    monkeypatch.setattr(bootstrap, "_RESAMPLES", 250)


DIFFERENCES = {
    "normal": (lambda: torch.randn(SIZE) + 1, 1, 0),
    "log-normal": (lambda: (1.5 * torch.randn(SIZE)).exp(), math.exp(1.5**2 / 2), 0),
    "log-normal gains": (lambda: -(1.5 * torch.randn(SIZE)).exp(), -math.exp(1.5**2 / 2), 0),
    "rare and large": (lambda: (torch.rand(SIZE) < 0.03) * torch.empty(SIZE).exponential_(0.1), 0.3, 0),
    "rare flips": (lambda: 100.0 * (torch.rand(SIZE) < 0.015) - 100.0 * (torch.rand(SIZE) < 0.005), 1, 100),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_the_interval_of_a_mean(name):
    draw, truth, unseen = DIFFERENCES[name]
    zeros = Statistics({"loss": torch.zeros(SIZE)})
    bounds = [
        paired_interval(lambda _, rows: rows.mean("loss"), zeros, Statistics({"loss": draw()}), unseen)
        for _ in range(600)
    ]
    assert 0.93 <= sum(low <= truth <= high for low, high in bounds) / len(bounds) < 1


def noisy_outputs(kind, count):
    """Return targets, the original's outputs, and outputs of which a tenth have taken heavy damage."""
    if kind == "labels":
        targets = (torch.rand(count, 5) < 0.2).float()
        before = 3 * targets - 1.5 + torch.randn(count, 5)
    else:
        targets = torch.randn(count, 1)
        before = targets + 0.5 * torch.randn(count, 1)
    return targets, before, before + 2 * torch.randn_like(before) * F.dropout(torch.ones(count, 1), 0.9).sign()


@pytest.mark.parametrize("kind", ["labels", "score", "values"])
def test_the_interval_of_a_metric_that_is_no_mean(kind):
    def drop(count):
        targets, before, after = noisy_outputs(kind, count)
        answer = build_answer(kind, AnswerContext())
        return Evaluation(answer, lambda: [Examples(targets, targets)], answer, lambda _: before).drop_of(
            lambda _: after
        )

    truth, drops = drop(200_000).points, [drop(SIZE) for _ in range(200)]
    assert sum(each.low <= truth <= each.high for each in drops) / len(drops) >= 0.93
    assert sum(each.high - each.low for each in drops) / len(drops) < 2.5 * truth


def test_unchanged_answers_do_not_pass_for_certainty():
    rows = Statistics({"right": torch.ones(SIZE)})
    bounds = paired_interval(lambda before, after: before.mean("right") - after.mean("right"), rows, rows, 100)
    assert bounds == pytest.approx((-1.37, 1.37), abs=0.01)


@pytest.mark.parametrize(("wrong", "is_memorized"), [(0, True), (40, False)])
def test_rows_that_the_original_may_have_memorized_do_not_hide_damage(wrong, is_memorized):
    """The margins shrink from 6 to 2, which flips no answer here, and would flip some on new rows."""
    answers = torch.arange(400) % 2
    targets = torch.cat([1 - answers[:wrong], answers[wrong:]])
    answer, logits = build_answer("class", AnswerContext()), F.one_hot(answers).float()
    drop = Evaluation(answer, lambda: [Examples(targets, targets)], answer, lambda _: 6 * logits).drop_of(
        lambda _: 2 * logits
    )
    divergence = F.kl_div((2 * logits).log_softmax(1), (6 * logits).softmax(1), reduction="batchmean").item()
    assert drop.points == 0 and drop.may_be_memorized is is_memorized
    assert drop.adjusted >= 29.9 * divergence if is_memorized else drop.adjusted < 15 * divergence
