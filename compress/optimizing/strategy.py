"""Choosing the next trial. This is a pure function of the history and the time left, so resuming just calls it.

Both kinds of goal take the same steps: choose the precision, find how much to prune, and then train. They differ in
what pruning converges on, which is either the bound on the drop or the limits on the file.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from compress.optimizing.boundaries import Boundary, DropBoundary, LimitBoundary
from compress.optimizing.state import SearchState, Situation
from compress.optimizing.trial import FLOAT_ARITHMETIC, FLOAT_PRECISIONS, Candidate, Trial
from compress.optimizing.tuning import Tuning


def next_trial(
    history: Sequence[Candidate], seconds_left: float, situation: Situation, tuning: Tuning | None = None
) -> Trial | None:
    """Return the most useful trial that fits in the time, or None to end the search."""
    state, goal = SearchState(history, seconds_left, situation, tuning or Tuning()), situation.goal
    if goal.limits and goal.is_met_by(history[0]):
        return None  # Nothing is more accurate than the model itself.
    if state.result_of(whole_model := Trial(state.precision)) is None:
        # Until some compressed file meets the goal, this trial starts however little time is left.
        earlier = [each.seconds_of("quantize", "export") for each in history[1:] if goal.is_met_by(each)]
        return whole_model if not earlier or state.has_time_for(max(earlier)) else None
    if state.unpruned.failure:
        return None  # Only float16 stays the chosen precision after failing, and a pruned model would fail too.
    if goal.limits and goal.fits(state.unpruned):
        return _last_unpruned_trial(state)  # Pruning could only lose more.

    if trial := _merging_trial(state) or _embedding_trial(state):
        return trial
    if goal.limits and state.merged and goal.fits(state.merged):
        return None
    base = Trial(state.final_precision, small_embeddings=_shrinks_embeddings(state), merges_padding=bool(state.merged))
    boundary: Boundary = LimitBoundary(state, base) if goal.limits else DropBoundary(state, base)
    if boundary.is_ready_for_training() and (trial := boundary.trained_trial()):
        return trial
    return boundary.untrained_trial() or boundary.trained_trial() or _last_unpruned_trial(state)


def next_file(state: SearchState) -> tuple[Trial, float] | None:
    """Return the trial that more time would start, and the seconds that a resumed search needs to get a file from it.

    Return None if the search is complete.
    """
    history, tuning = state.history, state.tuning
    if (trial := next_trial(history, math.inf, state.situation, tuning)) is None:
        return None

    def starts_within(seconds: float) -> bool:
        found = next_trial(history, seconds, state.situation, tuning)
        return found is not None and (bool(found.shares) or not trial.shares)

    # The strategy itself says how much time it wants. With less, it may settle for an unpruned trial.
    to_start = next(filter(starts_within, (1.1**power for power in itertools.count())))
    if state.result_of(Trial(state.precision)) is None:
        factor = tuning.first_int8_time if len(history) == 1 else tuning.careful_time
        return trial, max(to_start, factor * sum(history[-1].seconds.values()) / tuning.time_margin)
    # A resumed search measures the channels' costs again, and its first screened model may miss the bound.
    measuring = max((each.seconds_of("plan") for each in state.pruned), default=state.seconds_to_screen)
    to_finish = (2 * state.seconds_to_screen + state.seconds_to_export) / tuning.time_margin
    return trial, measuring + max(to_start, to_finish)


def _merging_trial(state: SearchState) -> Trial | None:
    """Return the next trial with merged padding, until one is accurate enough.

    Merging gains more speed than int8 does, so it is worth falling back on a slower but more exact precision.
    """
    if not (state.situation.can_merge_padding and state.goal.is_timed) or state.merged:
        return None
    precisions = [state.precision] if state.precision in FLOAT_ARITHMETIC else [state.precision, "in groups"]
    trials = (Trial(precision, merges_padding=True) for precision in precisions)
    trial = next((each for each in trials if state.result_of(each) is None), None)
    return trial if state.has_time_for(state.unpruned.seconds_of("quantize", "export")) else None


def _embedding_trial(state: SearchState) -> Trial | None:
    """Return the trial of 4-bit embeddings, if one is due. It is exported only under a limit on bytes."""
    needs_file = "bytes" in state.goal.limits
    if state.precision in FLOAT_PRECISIONS or not state.situation.has_large_embeddings:
        return None
    if state.goal.limits and not needs_file:
        return None
    trial = Trial(state.final_precision, small_embeddings=True, exports=needs_file)
    return trial if state.result_of(trial) is None and state.has_time_for(state.seconds_to_export) else None


def _shrinks_embeddings(state: SearchState) -> bool:
    tried = next((each for each in state.history if each.trial.small_embeddings), None)
    if tried is None or tried.drop is None:
        return False
    is_beyond_noise = tried.drop.low is not None and tried.drop.low > 0
    loss = max(tried.drop.suspected, tried.drop.points if is_beyond_noise else 0)
    return bool(tried.file) or loss <= state.tuning.embedding_allowance * state.goal.bound


def _last_unpruned_trial(state: SearchState) -> Trial | None:
    """Return a last unpruned trial in the final precision, if no pruned file meets the goal.

    It has 4-bit embeddings if they lose little.
    """
    if any(state.goal.is_met_by(each) for each in state.pruned) or not state.goal.fits(state.unpruned):
        return None
    careful = Trial(state.final_precision, merges_padding=bool(state.merged))
    options = [replace(careful, small_embeddings=True), careful] if _shrinks_embeddings(state) else [careful]
    for trial in options:
        if (found := state.result_of(trial)) is None:
            return trial if state.has_time_for(state.seconds_to_export) else None
        if state.goal.is_met_by(found):
            break
    return None
