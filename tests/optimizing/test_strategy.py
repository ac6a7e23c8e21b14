"""The strategy, driven by simulated models and clocks."""

import math
from dataclasses import replace

import pytest

from benchmarks.simulation import World, best_of, random_world, spent
from compress.optimizing.goal import Goal
from compress.optimizing.state import SearchState
from compress.optimizing.strategy import next_file, next_trial
from compress.optimizing.trial import Candidate, Trial
from compress.optimizing.tuning import Tuning

A_POINT = Goal(max_drop=1)


def precisions(history):
    return [each.trial.precision for each in history]


def test_quick_int8_comes_first_and_careful_int8_replaces_it_if_nothing_can_be_pruned():
    history = World(share_at_one_point=0.999).search(A_POINT, 1000)
    assert precisions(history)[:2] == ["float", "quick"]
    assert best_of(history, A_POINT).trial == Trial("careful")


@pytest.mark.parametrize("share", [0.15, 0.3, 0.5, 0.7, 0.85])
@pytest.mark.parametrize("growth", [1.2, 4])
def test_it_closes_in_on_the_bound_and_exports_few_of_its_trials(share, growth):
    history = World(share, growth, careful_drop=0, quick_drop=0).search(A_POINT, 1000)
    assert share <= best_of(history, A_POINT).shares["latency_ms"] < 1.1 * share
    assert sum(bool(each.file and each.shares) for each in history) <= 4


@pytest.mark.parametrize("seconds", [120, 300, 2000])
def test_every_search_ends_in_its_time_and_resumes_where_it_was(seconds):
    for world in map(random_world, range(40)):
        history = world.search(A_POINT, seconds)
        assert spent(history) <= seconds + world.export and best_of(history, A_POINT)
        trials = [each.trial for each in history]
        assert all(trial not in trials[:index] for index, trial in enumerate(trials))
        for count in range(1, len(history)):
            left = seconds - spent(history[:count])
            assert next_trial(history[:count], left, world.situation(A_POINT)) == trials[count]


@pytest.mark.parametrize(
    ("world", "ladder"),
    [
        (World(quick_drop=3), ["quick", "careful", "careful"]),
        (World(quick_drop=3, careful_drop=2), ["quick", "careful", "sensitive in float", "weights only"]),
        (World(int8_speedup=0.9), ["quick", "weights only"]),
    ],
)
def test_int8_that_is_too_lossy_or_too_slow_gives_way(world, ladder):
    assert precisions(world.search(A_POINT, 1000))[1 : len(ladder) + 1] == ladder


def test_a_failed_trial_is_not_made_again():
    world, history = World(), [World().result_of(Trial())]
    while trial := next_trial(history, math.inf, world.situation(A_POINT)):
        assert len(history) < 30 and trial not in [each.trial for each in history]
        history.append(Candidate("failed", trial, failure="It broke."))
    assert precisions(history)[:4] == ["float", "quick", "careful", "sensitive in float"]


def test_a_model_that_learns_anew_goes_far_beyond_refitting():
    world = World(0.8, most_steps=20_000, only_fine_tunes=False, seconds_a_step=0.1, drop_after_training=0.001)
    best = best_of(world.search(A_POINT, 1200), A_POINT)
    assert best.trial.retrains and best.shares["latency_ms"] < 0.35


def test_a_slow_machine_makes_one_attempt_that_is_long_enough_to_learn_anew():
    world = World(0.8, most_steps=20_000, only_fine_tunes=False, seconds_a_step=1.2, drop_after_training=0.001)
    [trained] = [each for each in world.search(A_POINT, 600) if each.epochs]
    assert trained.trial.retrains and 100 * trained.epochs >= 400


@pytest.mark.parametrize("limits", [{"bytes": 0.3}, {"macs": 0.2}, {"latency_ms": 0.1, "bytes": 0.5}])
def test_limits_are_met_closely_before_any_training(limits):
    history = World(most_steps=1000).search(goal := Goal(limits=limits), 2000)
    best = best_of(history, goal)
    assert 0.85 < max(best.figures[key] / limit for key, limit in limits.items()) <= 1
    assert [each for each in history if each.epochs] == [best]


def test_an_impossible_limit_ends_with_the_smallest_file():
    history = World(most_steps=1000).search(Goal(limits={"macs": 0.01}), 2000)
    assert history[-1].shares == {"macs": 0.02} and len(history) == 2


def test_small_embeddings_are_used_only_if_they_cost_little():
    world, situation = World(), replace(World().situation(A_POINT), has_large_embeddings=True)
    history = [world.result_of(Trial()), world.result_of(Trial("quick"))]
    screened = world.result_of(next_trial(history, 1000, situation))
    assert screened.trial.small_embeddings and not screened.file
    for cost, is_used in ((0.05, True), (0.5, False)):
        screened.drop = replace(screened.drop, suspected=cost)
        pruned = world.result_of(Trial("careful", {"latency_ms": 0.53}, exports=False))
        assert next_trial([*history, screened, pruned], 1000, situation).small_embeddings == is_used


def test_a_drop_near_zero_does_not_send_the_next_trial_far_beyond_the_bound():
    history = World(0.5, growth=12, careful_drop=0, quick_drop=0).search(A_POINT, 1000)
    assert min(each.trial.shares["latency_ms"] for each in history if each.trial.shares) > 0.4


@pytest.mark.parametrize("seconds", [60, 120, 300])
def test_the_advised_time_is_enough_to_start_the_trial_that_the_advice_names(seconds):
    advised = 0
    for world in map(random_world, range(40)):
        history, situation = world.search(A_POINT, seconds), world.situation(A_POINT)
        if upcoming := next_file(SearchState(history, 0, situation, Tuning())):
            started = next_trial(history, upcoming[1], situation)
            assert started and bool(started.shares) == bool(upcoming[0].shares)
            advised += 1
    assert advised


def test_no_slower_precision_is_tried_while_quick_int8_keeps_the_bound():
    history = World(share_at_one_point=0.999, quick_drop=0.6, careful_drop=1.2).search(A_POINT, 1000)
    assert set(precisions(history)) == {"float", "quick", "careful"}


@pytest.mark.parametrize(("drop", "following"), [(2, "careful"), (70, "in groups")])
def test_an_encoder_decoder_that_int8_ruins_gets_groups_at_once(drop, following):
    world = World(quick_drop=drop)
    history = [world.result_of(Trial()), world.result_of(Trial("quick"))]
    assert next_trial(history, 1000, replace(world.situation(A_POINT), generates=True)) == Trial(following)


def test_merged_padding_falls_back_on_groups_and_is_then_kept():
    world = World()
    situation = replace(world.situation(A_POINT), generates=True, can_merge_padding=True)
    history = world.search(A_POINT, 1000)[:2]
    for precision, points in (("quick", 3), ("in groups", 0.5)):
        trial = next_trial(history, 1000, situation)
        assert trial == Trial(precision, merges_padding=True)
        history.append(replace(history[1], trial=trial, drop=replace(history[1].drop, points=points)))
    screened = next_trial(history, 1000, situation)
    history.append(replace(history[1], trial=screened, shares=screened.shares, file=""))
    exported = next_trial(history, 1, situation)
    assert exported.shares and exported.merges_padding
