"""For every kind of answer, the drop that is estimated without labels follows the drop that labels show."""

import copy

import pytest
import torch

import compress
from compress.answers import evaluation as evaluation_module
from compress.answers.catalog import answer_class
from compress.answers.evaluation import Evaluation
from compress.answers.inference import sample_of
from compress.config.answer import KINDS
from compress.core.answer import Answer
from tests.answers.tiny import PROBLEMS, answer_for, trained


def evaluations(kind):
    """Return what judges against the trained model with labels, and what does so without."""
    model, answer = trained(kind), answer_for(kind)
    torch.manual_seed(1)
    examples = PROBLEMS[kind][0](1000)
    answer.fit(sample_of(answer, model, [examples.inputs]))
    unlabelled = examples._replace(targets=None)
    return Evaluation(answer, lambda: [examples], answer, model), Evaluation(answer, lambda: [unlabelled], None, model)


def damaged(kind):
    """Yield the model in plain int8, and then ever sparser."""
    model = trained(kind)
    yield compress.quantize(copy.deepcopy(model), [PROBLEMS[kind][0](100).inputs])
    for sparsity in (0.25, 0.5, 0.7, 0.95):
        yield compress.prune(copy.deepcopy(model), sparsity=sparsity)


def test_every_kind_has_a_problem():
    """Boxes and transcripts need more than a tensor of targets, and have tests of their own."""
    assert KINDS.keys() - PROBLEMS.keys() == {"boxes", "transcript"}


@pytest.mark.parametrize("kind", PROBLEMS)
def test_the_estimate_follows_the_labelled_drop(kind):
    labelled, unlabelled = evaluations(kind)
    assert not labelled.answer.is_guessing(labelled.baseline)
    bound = labelled.answer.default_bound(None)  # a point, or what stands for one in dB and in RMSE
    steps = [(labelled.drop_of(model), unlabelled.drop_of(model)) for model in damaged(kind)]
    for true, estimate in steps:
        assert 0.6 * true.points - bound <= estimate.points <= 4 * true.points + 2, (true, estimate)
        assert (true.kind, estimate.kind) == ("measured", "estimated")
        assert true.expected == pytest.approx(estimate.points, abs=1e-3)
        assert true.low < true.points < true.high and estimate.low <= estimate.points <= estimate.high
    assert steps[0][0].points < 0.5 and steps[0][1].points <= bound
    assert steps[-1][0].points > 5 * bound and steps[-1][1].points > 5 * bound


@pytest.mark.parametrize("kind", PROBLEMS)
def test_the_original_loses_nothing_and_its_imitation_is_least_where_it_stands(kind):
    _, unlabelled = evaluations(kind)
    same, answer = unlabelled.drop_of(copy.deepcopy(trained(kind))), unlabelled.answer
    assert (same.points, same.divergence, same.metric) == pytest.approx((0, 0, 100), abs=1e-3)
    inputs = PROBLEMS[kind][0](20).inputs
    readings = [answer.read(model(inputs), inputs) for model in (trained(kind), *list(damaged(kind))[2::2])]
    losses = [answer.imitation_loss(each, answer.soft_targets(readings[0], 2), 2).item() for each in readings]
    assert losses[0] == pytest.approx(0, abs=1e-5) and losses[0] < losses[1] < losses[2]


@pytest.mark.parametrize("kind", PROBLEMS)
def test_outputs_that_are_not_numbers_pass_no_bound(kind):
    broken = copy.deepcopy(trained(kind))
    list(broken.parameters())[-1].data[0] = torch.nan
    assert [each.drop_of(broken).points for each in evaluations(kind)] == [torch.inf, torch.inf]


def test_the_sampled_divergence_of_next_tokens_equals_the_exact_one():
    _, unlabelled = evaluations("next_token")
    model, tokens = list(damaged("next_token"))[2], unlabelled.batches()[0].inputs
    exact = torch.kl_div(model(tokens).log_softmax(2), trained("next_token")(tokens).softmax(2)).sum(2).mean()
    assert unlabelled.drop_of(model).divergence == pytest.approx(exact.item(), rel=0.02)


@pytest.mark.parametrize(("room", "calls"), [(0, 3), (1 << 20, 1)])
def test_the_original_runs_again_only_if_its_answers_do_not_fit_in_memory(room, calls, monkeypatch):
    monkeypatch.setattr(evaluation_module, "_KEPT_BYTES", room)
    (_, unlabelled), seen, other = evaluations("class"), [], list(damaged("class"))[3]
    unlabelled.original = lambda x: seen.append(x) or trained("class")(x)
    assert unlabelled.drop_of(other) == unlabelled.drop_of(other) and len(seen) == calls


def test_a_new_kind_is_told_what_it_lacks(monkeypatch):
    monkeypatch.setattr("compress.answers.values.Values.show_change", Answer.show_change)
    monkeypatch.setitem(KINDS, "direction", KINDS["values"])
    with pytest.raises(TypeError, match='lacks show_change, kind = "direction"'):
        answer_class("direction")
