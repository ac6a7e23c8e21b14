"""Each metric equals the one in its field's own library."""

import random

import pytest
import torch
from scipy.stats import spearmanr
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score, jaccard_score, ndcg_score
from torch.nn import functional as F

from compress.answers.catalog import build_answer
from compress.answers.evaluation import Evaluation
from compress.answers.span import Question, squad_scores
from compress.core.answer import NO_TARGET, AnswerContext, Examples
from compress.core.statistics import Statistics


def metric(kind, outputs, targets, records=None, groups=None, **context):
    answer = build_answer(kind, AnswerContext(has_groups=groups is not None, **context))
    examples = Examples(torch.zeros(len(targets)), targets, records, groups=groups)
    evaluation = Evaluation(answer, lambda: [examples], answer)
    return answer.metric, float(evaluation.figures(evaluation.run(lambda _: outputs))[answer.metric])


@pytest.mark.parametrize("prefixes", ["BI", "BIES", "I"])
def test_entity_f1_equals_seqevals(prefixes):
    labels = ["O", *(f"{prefix}-{kind}" for kind in ("PER", "LOC") for prefix in prefixes)]
    true = torch.randint(len(labels), (60, 12))
    given = true.where(torch.rand(true.shape) < 0.8, torch.randint(len(labels), true.shape))
    is_word = torch.rand(true.shape) < 0.8

    def named(tags):
        return [[labels[tag] for tag in row[flags]] for row, flags in zip(tags, is_word, strict=True)]

    found = metric("tags", F.one_hot(given).float(), true.where(is_word, NO_TARGET), labels=labels, axis=2)
    assert found == ("f1", pytest.approx(100 * entity_f1(named(true), named(given))))


def test_tags_without_entities_are_judged_by_word():
    true, given = torch.tensor([[0, 1, NO_TARGET, 1], [1, 0, 0, NO_TARGET]]), torch.tensor([[0, 0, 0, 1], [1, 0, 0, 1]])
    found = metric("tags", F.one_hot(given).float(), true, labels=["NOUN", "VERB"], axis=2)
    assert found == ("accuracy", pytest.approx(100 * 5 / 6))


@pytest.mark.parametrize(
    ("predicted", "answers", "f1", "exact"),
    [
        ("The Denver Broncos!", ["denver broncos"], 100, 100),
        ("Denver", ["Denver Broncos", "the Broncos"], 100 * 2 / 3, 0),
        ("red red wine", ["red wine"], 80, 0),
        ("theatre", ["atre"], 0, 0),
        ("", [], 100, 100),
        ("Paris", [], 0, 0),
        ("", ["Paris"], 0, 0),
    ],
)
def test_squads_formula(predicted, answers, f1, exact):
    assert squad_scores(predicted, answers) == pytest.approx((f1, exact))


def test_a_span_lies_in_the_context_and_ends_after_it_starts():
    question = Question("to Paris, France", [None, None, (0, 2), (3, 8), (8, 9), (10, 16), None], ["Paris"])
    start, end = torch.tensor([[9.0, 9, 0, 5, 0, 0, 0]]), torch.tensor([[9.0, 9, 4, 1, 0, 3, 9]])
    outputs = {"start_logits": start, "end_logits": end}
    assert metric("span", outputs, torch.tensor([[3, 3]]), [question]) == ("f1", pytest.approx(100 * 2 / 3))
    assert metric("span", outputs, torch.tensor([[3, 3]]), [question], allows_no_answer=True)[1] == 0


def test_multi_label_f1_equals_scikit_learns():
    true, logits = (torch.rand(80, 7) < 0.3).float(), torch.randn(80, 7)
    assert metric("labels", logits, true) == ("f1", pytest.approx(100 * f1_score(true, logits > 0, average="micro")))


def test_ndcg_equals_scikit_learns_also_with_ties_and_shuffled_rows():
    grades, scores = torch.randint(4, (30, 15)).float(), torch.randn(30, 15).round(decimals=1)
    grades[0] = 0
    order, queries = torch.randperm(450), torch.arange(30).repeat_interleave(15)
    found = metric("score", scores.view(-1, 1)[order], grades.flatten()[order], groups=queries[order])
    assert found == ("ndcg", pytest.approx(100 * ndcg_score(grades, scores, k=10)))


def test_spearman_equals_scipys_for_scores_and_for_cosines():
    true, first = torch.randint(6, (90,)).float(), torch.randn(90, 8)
    second = first * true[:, None] + 3 * torch.randn(90, 8)
    cosines = F.cosine_similarity(first, second)
    wanted = ("spearman", pytest.approx(100 * spearmanr(cosines, true).statistic, abs=1e-3))
    assert metric("score", cosines[:, None], true) == wanted
    assert metric("embedding", torch.cat([first, second]), true.repeat(2), groups=torch.arange(90).repeat(2)) == wanted


def test_a_weighted_spearman_equals_that_of_the_repeated_rows():
    x, y, counts = (
        torch.randn(40).round(decimals=1),
        torch.randn(40),
        torch.tensor(random.Random(0).choices(range(4), k=40)),
    )
    weighted = Statistics({"x": x, "y": y}, counts[None].double()).spearman("x", "y")
    repeated = spearmanr(x.repeat_interleave(counts), y.repeat_interleave(counts)).statistic
    assert float(weighted) == pytest.approx(100 * repeated, abs=1e-3)


def test_perplexity_weighs_every_token_alike():
    logits, tokens = torch.randn(3, 6, 11), torch.randint(11, (3, 6))
    tokens[0, 2:] = NO_TARGET
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    assert metric("next_token", logits, tokens) == ("perplexity", pytest.approx(float(loss.exp())))


def test_mean_iou_equals_scikit_learns():
    logits, masks = torch.randn(5, 3, 6, 6), torch.randint(3, (5, 6, 6))
    wanted = jaccard_score(masks.flatten(), logits.argmax(1).flatten(), average="macro")
    assert metric("mask", logits, masks) == ("miou", pytest.approx(100 * wanted))


def test_psnr_is_the_mean_over_images_of_clamped_pixels():
    outputs, wanted = torch.tensor([0.9, 0.99]).view(2, 1, 1, 1).repeat(1, 1, 2, 2), torch.ones(2, 1, 2, 2)
    assert metric("image", outputs, wanted) == ("psnr", pytest.approx(30, abs=1e-3))
    assert metric("image", 2 * wanted, wanted)[1] == pytest.approx(100)


@pytest.mark.parametrize(("classes", "has_top5"), [(2, False), (5, False), (6, True)])
def test_top5_needs_more_than_five_classes(classes, has_top5):
    answer, examples = build_answer("class", AnswerContext()), Examples(None, torch.zeros(4, dtype=torch.long))
    assert ("top5" in answer.measure(torch.randn(4, classes), examples)) == has_top5
