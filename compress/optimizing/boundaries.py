"""Choosing how much to prune, by converging on the bound on the drop or on the limits on the file."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from compress.optimizing.state import SearchState
from compress.optimizing.trial import Candidate, Trial

_LATENCY = "latency_ms"
_LEAST_USE = 0.02
"""`_share_used` is clipped to at least this value. Smaller values are noise, and their logarithms would mislead."""


class Boundary(Protocol):
    """Proposes pruned trials. Each method returns None if no such trial is worth making in the time that is left."""

    def untrained_trial(self) -> Trial | None: ...

    def trained_trial(self) -> Trial | None: ...

    def is_ready_for_training(self) -> bool:
        """Return whether training now promises more than further untrained trials."""


@dataclass
class DropBoundary:
    """Searches for the smallest share of the latency whose drop stays within the bound.

    Untrained trials are screened (evaluated in torch, without an export), which is quick. Only the best of them is
    exported.
    """

    state: SearchState
    base: Trial
    """The precision that every exported trial gets."""

    def untrained_trial(self) -> Trial | None:
        state, winner = self.state, self._screened_winner()
        share = self._worth_trying(self._predicted_share(self._untrained), self._untrained)
        # Until a pruned file meets the goal, reserve time for two exports: a file may lose more than it did in torch.
        is_first = not any(map(state.goal.is_met_by, state.pruned))
        exports = 2 if winner and is_first else 1
        has_time = state.has_time_for(state.seconds_to_screen + exports * state.seconds_to_export)
        # One good file is exported early, to be safe. Later winners wait until nothing better can be found.
        is_first_good = winner and self._share_used(winner) >= state.tuning.good_use and not self._holds_good_file()
        is_good_enough = is_first_good or (winner and self._has_screened_enough())
        if share and has_time and not is_good_enough:
            return Trial(self.base.precision, {_LATENCY: share}, exports=False)
        # The first pruned file is worth exceeding the time limit. A slightly faster one is not.
        if winner and (is_first or state.has_time_for(state.seconds_to_export)):
            return replace(self.base, shares=winner.trial.shares)
        return None

    def is_ready_for_training(self) -> bool:
        """Return whether to train now. Training may gain nothing, so untrained trials come first.

        They end once a file uses enough of the bound, or once enough have been screened and retraining is possible.
        """
        return not self._screened_winner() and (self._has_screened_enough() or self._holds_good_file())

    def trained_trial(self) -> Trial | None:
        state, tuning = self.state, self.state.tuning
        if not self._untrained or any(each.failure for each in self._trained):
            return None
        if self._trained:
            retrains, wanted = self._trained[0].trial.retrains, self._predicted_share(self._trained)
        elif retrains := self._can_retrain():
            wanted = tuning.gain_of_retraining * self._predicted_share(self._untrained)
        else:
            wanted = self._predicted_share(self._untrained, tuning.drop_after_training)
        if (share := self._worth_trying(wanted, self._trained)) is None:
            return None
        # Short of time, one long attempt gains more than several that are too short.
        for attempts in range(max(1, tuning.trained_attempts - len(self._trained)), 0, -1):
            seconds = state.training_seconds(attempts, share)
            if seconds and (attempts == 1 or not retrains or state.retrains_in(seconds / attempts, share)):
                return replace(self.base, shares={_LATENCY: share}, retrains=retrains, training_seconds=seconds)
        return None

    @cached_property
    def _untrained(self) -> list[Candidate]:
        """The latest untrained result at each share. An exported file replaces its screening result."""
        untrained = (each for each in self.state.pruned if not each.trial.training_seconds)
        return list({each.trial.shares[_LATENCY]: each for each in untrained}.values())

    @cached_property
    def _trained(self) -> list[Candidate]:
        return [each for each in self.state.pruned if each.trial.training_seconds]

    def _holds_good_file(self) -> bool:
        files = filter(self.state.goal.is_met_by, self._untrained)
        return any(self._share_used(each) >= self.state.tuning.good_use for each in files)

    def _can_retrain(self) -> bool:
        share = self.state.tuning.gain_of_retraining * self._predicted_share(self._untrained)
        return self.state.retrains_in(self.state.training_seconds(1, share), share)

    def _has_screened_enough(self) -> bool:
        has_started = any(each.trial.retrains for each in self._trained)
        enough = len(self._untrained) >= self.state.tuning.screens_before_retraining
        return enough and (has_started or self._can_retrain())

    @cached_property
    def _quantization_drop(self) -> float:
        """The drop that quantization is expected to add to a screened model's drop.

        The first estimate comes from the unpruned file's changed outputs, which are the least noisy signal. It is
        raised if an exported file has lost more than that beyond its screening result.
        """
        state, drop = self.state, self.state.unpruned.drop
        assert drop
        own = max(drop.suspected or drop.points, 0) * (state.tuning.careful_drop if state.precision == "quick" else 1)
        screened = {_share_of(each): each.adjusted_drop for each in state.pruned if each.drop and not each.file}
        files = (each for each in self._untrained if each.file and _share_of(each) in screened)
        own = max([own, *(each.adjusted_drop - screened[_share_of(each)] for each in files)])
        return min(own, state.tuning.aimed_use * state.goal.bound)

    def _share_used(self, candidate: Candidate) -> float:
        """Return the drop from pruning, divided by (bound - quantization drop). Above 1, the bound is exceeded."""
        from_pruning = candidate.adjusted_drop - (self._quantization_drop if candidate.file else 0)
        return from_pruning / max(self.state.goal.bound - self._quantization_drop, 1e-9)

    def _screened_winner(self) -> Candidate | None:
        """Return the fastest screened model that should give a better file than any so far."""
        files = [each for each in self.state.pruned if self.state.goal.is_met_by(each)]
        to_beat = self.state.tuning.least_gain * min(map(_share_of, files), default=1)
        failed = max(
            (_share_of(each) for each in self._untrained if each.file and self._share_used(each) > 1), default=0
        )
        screened = [each for each in self._untrained if not each.file and self._share_used(each) <= 1]
        return min((each for each in screened if failed < _share_of(each) <= to_beat), key=_share_of, default=None)

    def _predicted_share(self, tried: list[Candidate], remains: float = 1) -> float:
        """Predict the share of the latency at which the drop is just within the bound.

        Each tried drop is first multiplied by `remains`. The drop is modelled as a power of the gain in speed, 1 /
        share - 1, so the interpolation is log-log.
        """
        tuning = self.state.tuning
        if not (tried := sorted((each for each in tried if _share_of(each) < 1), key=_share_of, reverse=True)):
            has_targets = self.state.situation.has_targets
            return tuning.first_share_with_targets if has_targets else tuning.first_share_without_targets
        gains = np.log([1 / _share_of(each) - 1 for each in tried])
        uses = np.log(np.clip([remains * self._share_used(each) for each in tried], _LEAST_USE, 1 / _LEAST_USE))
        uses, aim = np.maximum.accumulate(uses), np.log(tuning.aimed_use)
        beyond = aim - np.clip(aim, uses[0], uses[-1])
        gain = np.exp(np.interp(aim, uses, gains) + min(beyond / tuning.growth, np.log(tuning.longest_stride)))
        return float(1 / (1 + gain))

    def _worth_trying(self, share: float, alike: list[Candidate]) -> float | None:
        """Clip a share to the range that is still open, or return None if that range is empty.

        It must be clearly below each share that has met the bound, and clearly above each that failed among `alike`.
        """
        margin, accurate = (
            self.state.tuning.least_gain,
            [each for each in self._everything if self._share_used(each) <= 1],
        )
        if any(_share_of(each) > each.trial.shares[_LATENCY] for each in alike if self._share_used(each) <= 1):
            return None  # Nothing more can be removed.
        failed = [max(_share_of(each), each.trial.shares[_LATENCY]) for each in alike if self._share_used(each) > 1]
        lowest, highest = max(failed, default=0) / margin, min(map(_share_of, accurate), default=1) * margin
        return float(np.clip(share, lowest, highest)) if lowest < highest else None

    @property
    def _everything(self) -> list[Candidate]:
        return self._untrained + self._trained


def _share_of(candidate: Candidate) -> float:
    return (candidate.shares or candidate.trial.shares)[_LATENCY]


@dataclass
class LimitBoundary:
    """Searches for the largest shares whose file meets the limits, and trains that model.

    Size and speed don't depend on training, so the shares are found with untrained files first.
    """

    state: SearchState
    base: Trial

    def untrained_trial(self) -> Trial | None:
        state = self.state
        if state.goal.fits(self._whole) or not state.has_time_for(state.seconds_to_screen + state.seconds_to_export):
            return None
        return self._sizing_trial(retrains=False)

    def is_ready_for_training(self) -> bool:
        return False  # Untrained trials end by themselves, once a file is close to the limits.

    def trained_trial(self) -> Trial | None:
        state = self.state
        if (sized := self._best_sized(retrains=False)) is None:
            return None
        share = sized.figures["macs"] / self._whole.figures["macs"]
        if not (seconds := state.training_seconds(1, share)):
            return None
        if trained := [each for each in state.pruned if each.trial.training_seconds]:
            return self._second_attempt(trained[-1], seconds) if len(trained) < state.tuning.trained_attempts else None
        # Retraining favours other widths, and can remove whole blocks, so its files are sized anew.
        if "bytes" not in state.goal.limits and state.retrains_in(seconds, share):
            if trial := self._sizing_trial(retrains=True):
                return trial
            sized = self._best_sized(retrains=True) or sized
        return replace(sized.trial, training_seconds=seconds)

    def _second_attempt(self, latest: Candidate, seconds: float) -> Trial | None:
        if latest.failure or self.state.goal.is_met_by(latest):
            return None
        if not self.state.goal.fits(latest):
            tighter = {key: self.state.tuning.least_gain * share for key, share in self._corrected(latest).items()}
            return replace(latest.trial, shares=tighter, training_seconds=seconds)
        if seconds > latest.seconds_of("train"):  # The file is small enough but not good enough, so it trains longer.
            return replace(latest.trial, training_seconds=seconds, most_epochs=3 * latest.epochs)
        return None

    @cached_property
    def _whole(self) -> Candidate:
        """The unpruned candidate in the base precision, or else in the search's current one."""
        found = self.state.result_of(self.base)
        return found if found and found.file else self.state.unpruned

    @cached_property
    def _aims(self) -> dict[str, float]:
        return {key: limit * self.state.tuning.margins[key] for key, limit in self.state.goal.limits.items()}

    def _share_used(self, candidate: Candidate) -> float:
        """Return the largest ratio of a figure to its aim, which is the limit times its margin."""
        return max(candidate.figures[key] / aim for key, aim in self._aims.items())

    def _sized(self, retrains: bool) -> list[Candidate]:
        untrained = (each for each in self.state.pruned if not each.trial.training_seconds)
        return [each for each in untrained if each.trial.retrains == retrains]

    def _best_sized(self, retrains: bool) -> Candidate | None:
        return max(filter(self.state.goal.fits, self._sized(retrains)), key=self._share_used, default=None)

    def _sizing_trial(self, retrains: bool) -> Trial | None:
        tuning, tried = self.state.tuning, self._sized(retrains)
        if not tried:
            shares = {key: min(1, aim / self._whole.figures[key]) for key, aim in self._aims.items()}
            return replace(self.base, shares=shares, retrains=retrains)
        latest, fits = tried[-1], self.state.goal.fits(tried[-1])
        if (
            latest.failure
            or len(tried) >= tuning.most_corrections
            or (fits and self._share_used(latest) > tuning.close_enough)
        ):
            return None
        is_smallest = any(latest.shares[key] > share for key, share in latest.trial.shares.items())
        is_repeated = any(each.shares == latest.shares for each in tried[:-1])
        if (is_smallest and not fits) or (is_repeated and self._best_sized(retrains)):
            return None
        return replace(latest.trial, shares=self._corrected(latest))

    def _corrected(self, latest: Candidate) -> dict[str, float]:
        """Return the shares that should hit the aims, on the line through the unpruned file and the latest one."""
        shares = {}
        for key, aim in self._aims.items():
            share, figure = latest.shares[key], latest.figures[key]
            saved = self._whole.figures[key] - figure
            slope = (1 - share) / saved if saved > 0 and share < 1 else share / figure
            shares[key] = float(np.clip(share + slope * (0.995 * aim - figure), 0, 1))
        return shares
