"""Which candidates to try, in the time that is left."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from compress.core.layers import layer_name, layers_of
from compress.core.modules import copy_model
from compress.errors import CompressError, Interrupted, first_line
from compress.exporting.exporter import deployable, serialize
from compress.exporting.writer import exportable
from compress.graph.costs import total_costs
from compress.optimizing.allotment import allot, as_policies
from compress.optimizing.contest import Contest
from compress.optimizing.frontier import Frontier
from compress.optimizing.goal import Candidate
from compress.optimizing.landscape import Allocation, Landscape
from compress.optimizing.recovery import Recovery
from compress.reporting.tables import show

log = logging.getLogger(__name__)
_MARGINS = {"bytes": 0.98, "macs": 1.0, "latency_ms": 0.92}
"""How much of each limit to aim for. Training moves the zeros about, and timings scatter."""
_CORRECTIONS = 5
_ATTEMPTS = 3
_SHARE_FOR_CALIBRATING, _PASSES_TO_CALIBRATE = 0.12, 12
_FIRST_SHARE_WITH_LABELS, _FIRST_SHARE = 0.6, 0.8
_DROP_AFTER_TRAINING = 0.6
"""Of a drop, what gentle training is expected to leave."""
_GAIN_OF_RETRAINING = 0.35
"""Of the latency that is within reach without training, what is tried first where the model learns anew."""


class Search:
    def __init__(self, contest: Contest, seconds: float, deadline: float) -> None:
        self.contest, self.experiment, self.goal, self.deadline = contest, contest.experiment, contest.goal, deadline
        affordable = _SHARE_FOR_CALIBRATING * seconds / (_PASSES_TO_CALIBRATE * contest.seconds_an_input)
        self.samples = int(np.clip(affordable, 64, 2048))
        """For refitting. Quantizing needs half as many."""
        self.quantize: dict[str, Any] | None = None
        self.recovery = Recovery(self.experiment, contest.baseline)
        self._overhead = 0.0
        """The seconds that a pruned candidate takes apart from training."""

    def run(self) -> None:
        try:
            self._explore()
        except Interrupted:
            raise
        except (CompressError, RuntimeError) as error:  # a model may fail only once it is pruned or trained
            self.contest.note(f"The search ended early, with what it had found: {first_line(error)}")

    def _explore(self) -> None:
        if self.goal.limits and self.contest.best is self.contest.candidates[0]:
            return  # nothing is more accurate than the model itself
        unpruned = self._choose_precision()
        if self.goal.limits and not self.goal.exceeded(unpruned.figures):
            return  # pruning could only lose more
        started = time.monotonic()
        log.info("Measuring what each layer costs, and what it does for the output.")
        batches, sparse = math.ceil(self.samples / self.experiment.task.batch_size), "bytes" in self.goal.limits
        in_integers = self.quantize is not None if self.goal.is_timed else None
        self.landscape = Landscape(self.experiment, self.contest.baseline, batches, sparse, in_integers)
        self._overhead = unpruned.seconds + time.monotonic() - started
        shrinks = self._shrink_embeddings()
        if not self.goal.limits:
            self._speed_up(unpruned)
        if shrinks and ("bytes" in self.goal.limits or self.contest.best is unpruned):
            unpruned = self.contest.enter("int8, with 4-bit embeddings", [{"quantize": self.quantize}]) or unpruned
        if self.goal.exceeded(unpruned.figures):
            self._meet_limits(unpruned)

    def _choose_precision(self) -> Candidate:
        """Settles `quantize`, and returns the candidate that has it with nothing pruned."""
        goal, contest, in_float = self.goal, self.contest, self.contest.candidates[0]
        if goal.limits.keys() == {"macs"}:
            return in_float
        # Integer activations save no bytes, and a regression feels their noise.
        keys: dict[str, Any] = {"calibration_samples": max(64, self.samples // 2)}
        keys |= {} if goal.is_timed or self.experiment.task.answer.has_temperature else {"weights_only": True}
        if (plain := contest.enter("int8", [{"quantize": keys}])) is None:
            return in_float
        times = [each.figures["latency_ms"] for each in (plain, in_float)]
        if "bytes" not in goal.limits and times[0] >= times[1]:
            contest.note(f"int8 takes {times[0]:.3g} ms here, and float {times[1]:.3g} ms, so pruning is in float.")
            return in_float
        if not goal.is_accurate(plain):
            mixed, careful = keys | {"max_drop": (goal.max_drop or 0) / 2}, None
            if mixed["max_drop"] > 0:
                careful = contest.enter("int8, with the most sensitive layers in float", [{"quantize": mixed}])
            if careful and goal.is_accurate(careful):
                keys, plain = mixed, careful
            elif not goal.limits:
                contest.note("int8 loses more than the bound allows, so pruning goes on in float.")
                return in_float
        self.quantize = keys
        return plain

    def _shrink_embeddings(self) -> bool:
        """To 4 bits, where they are much of the file. They take no time, so a bound on the drop must have room."""
        layers = layers_of(self.contest.baseline).items()
        tables = {name: layer.weight.numel() for name, layer in layers if layer.type.kind == "embedding"}
        if self.quantize is None or sum(tables.values()) < self.landscape.sizes.sum() / 4:
            return False
        largest = layer_name(max(tables, key=tables.__getitem__))
        keys = {"embedding_bits": 4, "overrides": [{"targets": [largest], "group_size": 64}]}
        alone = keys | {"targets": [largest], "calibration_samples": 16}
        drop = self.contest.drop_of(self._quickly([{"quantize": alone}]))
        cost = drop.expected / 2  # an estimate errs high
        shrinks = "bytes" in self.goal.limits or cost <= (self.goal.max_drop or 0) / 10
        log.info(
            f"4-bit embeddings cost about {cost:.2g}, so candidates will {'have' if shrinks else 'do without'} them."
        )
        self.quantize |= keys if shrinks else {}
        return shrinks

    def _speed_up(self, unpruned: Candidate) -> None:
        """Close in on the fastest allocation within the bound. Candidates without training are quick and sure to do no
        harm of their own, so they come first, and again if time is left.
        """
        frontier = Frontier(self.landscape, unpruned.risk, self.goal.max_drop or 0)
        while not self._is_time_to_train(frontier) and self._try_untrained(frontier):
            pass
        self._speed_up_with_training(frontier)
        while not self.landscape.expects_retraining and self._try_untrained(frontier):
            pass
        if self.contest.best is unpruned and len(frontier.shares) > 1:
            tried_any = any(each.share < 1 for each in self.contest.candidates)
            why = "none that was tried is both faster and within the bound" if tried_any else "the time was too short"
            self.contest.note(f"No pruned file was chosen, as {why}. More --seconds, data or --max-drop leave room.")

    def _reach(self, frontier: Frontier, remains: float = 1) -> float:
        """The share that is to be tried next, by the candidates without training."""
        if tried := self._pruned(trained=False):
            return frontier.reach(tried, remains)
        return _FIRST_SHARE_WITH_LABELS if self.experiment.task.has_targets else _FIRST_SHARE

    def _try_untrained(self, frontier: Frontier) -> bool:
        if self._seconds_left() <= self._overhead:
            return False
        found = self._worth_trying(frontier, self._reach(frontier), trained=False)
        return found is not None and self._try(*found, epochs=0)

    def _is_time_to_train(self, frontier: Frontier) -> bool:
        """Gentle training may gain nothing, so it waits for an answer that makes good use of the bound."""
        tried = self._pruned(trained=False)
        if not tried or not (epochs := self._epochs_for(frontier.at(self._reach(frontier)), 1)):
            return False
        if self.recovery.retrains(epochs):
            return len(tried) > 1 or frontier.spent_by(tried[0]) > 1 / 3
        return any(1 / 2 < frontier.spent_by(each) <= 1 for each in tried)

    def _speed_up_with_training(self, frontier: Frontier) -> None:
        reach, share = self._reach(frontier), self._reach(frontier, _DROP_AFTER_TRAINING)
        counts = range(int(np.clip(self._seconds_left() / (3 * self._overhead), 1, _ATTEMPTS)), 0, -1)
        attempts = next((count for count in counts if self._epochs_for(frontier.at(reach), count)), 1)
        # Short of time, few long attempts gain more than many that barely learn anew.
        bold = frontier.at(reach * _GAIN_OF_RETRAINING)
        if enough := [count for count in counts if self.recovery.retrains(self._epochs_for(bold, count) / count)]:
            self.landscape.expect_retraining()
            frontier = Frontier(self.landscape, frontier.floor, frontier.bound)
            attempts, share = enough[0], reach * _GAIN_OF_RETRAINING
        while found := self._worth_trying(frontier, share, trained=True):
            left = max(1, attempts - len(self._pruned(trained=True)))
            epochs = self._epochs_for(found[0], left) or self._epochs_for(found[0], 1)
            if not epochs or not self._try(*found, epochs):
                return
            share = frontier.reach(self._pruned(trained=True))

    def _pruned(self, trained: bool) -> list[Candidate]:
        return [each for each in self.contest.candidates if each.share < 1 and bool(each.epochs) == trained]

    def _worth_trying(self, frontier: Frontier, share: float, trained: bool) -> tuple[Allocation, float] | None:
        good = min((each.share for each in self.contest.candidates if self.goal.is_accurate(each)), default=1)
        bad = max((each.share for each in self._pruned(trained) if not self.goal.is_accurate(each)), default=0)
        return frontier.nearest(share, bad, good)

    def _try(self, allocation: Allocation, share: float, epochs: float) -> bool:
        """Returns whether it gave a new candidate."""
        made = len(self.contest.candidates)
        self._enter(f"pruned to {share:.1%} of the time", allocation, epochs, share)
        return len(self.contest.candidates) > made

    def _meet_limits(self, unpruned: Candidate) -> None:
        """First without training, so as to hold an answer, and then with as much as there is time for."""
        goal, aims = self.goal, {key: limit * _MARGINS[key] for key, limit in self.goal.limits.items()}
        wanted = self.experiment.recipe.train.epochs
        allocation, figures = self.allocate(aims, unpruned)
        latest = None if goal.exceeded(figures) else self._enter("pruned", allocation, 0)
        if "bytes" not in goal.limits and self.recovery.retrains(self._epochs_for(allocation, 1)):
            self.landscape.expect_retraining()
            (allocation, figures), latest = self.allocate(aims, unpruned), None
        if goal.exceeded(figures):
            self._enter("the smallest allocation", allocation, 0)
            return
        for attempt in range(1, _ATTEMPTS + 1):
            if exceeded := goal.exceeded(figures := latest.figures if latest else figures):
                aims |= {key: aims[key] * 0.97 * goal.limits[key] / figures[key] for key in exceeded}
                allocation, figures = self.allocate(aims, unpruned)
            share = figures["macs"] / unpruned.figures["macs"]
            if not (epochs := self._epochs_for(allocation, 1, wanted)) and not exceeded:
                return
            latest = self._enter(f"attempt {attempt}", allocation, epochs, share)
            if latest is None or goal.is_met_by(latest):
                return
            if not goal.exceeded(latest.figures):  # small enough but not good enough, so train for longer
                wanted = 3 * epochs
                if self._epochs_for(allocation, 1, wanted) <= epochs:
                    return

    def allocate(self, aims: dict[str, float], unpruned: Candidate) -> tuple[Allocation, dict[str, float]]:
        """Estimates guide the allocation, and whole files correct the estimates, by the secant method."""
        landscape, tried = self.landscape, [(self.landscape.untouched(), unpruned.figures)]
        for _ in range(_CORRECTIONS):
            allocation = landscape.untouched()
            for key in sorted(aims, key="bytes".__eq__):
                cost, (latest, measured) = getattr(landscape, key), tried[-1]
                saved, promised = unpruned.figures[key] - measured[key], cost(tried[0][0]) - cost(latest)
                slope = promised / saved if min(saved, promised) > 0 else min(1, cost(latest) / measured[key])
                budget = cost(latest) + slope * (0.995 * aims[key] - measured[key])
                allocation = allot(landscape, cost, budget, key == "bytes", allocation)
            if len(tried) > 1 and all(map(np.array_equal, vars(allocation).values(), vars(tried[-1][0]).values())):
                break
            tried.append((allocation, figures := self.measure(allocation)))
            log.info("Untrained: " + ", ".join(f"{key} {show(figures[key])} (aim {show(aims[key])})" for key in aims))
            if 0.95 < _usage(aims, figures) <= 1:
                break
        tried = sorted(tried[1:], key=lambda trial: _usage(aims, trial[1]))
        return ([trial for trial in tried if _usage(aims, trial[1]) <= 1] or tried[:1])[-1]

    def measure(self, allocation: Allocation) -> dict[str, float]:
        """Size and speed don't depend on training, so they are measured before any is spent."""
        example, settings = self.contest.example, self.experiment.recipe.export
        model = deployable(self._quickly(as_policies(self.landscape, allocation, self.quantize, False)), example)
        figures: dict[str, float] = {"macs": total_costs(model, example)["macs"]}
        if self.goal.limits.keys() - {"macs"}:
            content = serialize(
                exportable(model, example, settings), example, settings, self.experiment.task.metadata()
            )
            figures |= {"bytes": len(content), "latency_ms": self.contest.latency_ms(content)}
        return figures

    def _quickly(self, policies: list[dict[str, Any]]) -> nn.Module:
        """The baseline after these policies, without what only serves accuracy."""
        for policy in policies:
            for key in self.landscape.pruning:
                policy.get("prune", {}).pop(key, None)
            if keys := policy.get("quantize"):
                keys.update(calibration_samples=16, rounding="nearest", equalize=False, bias_correction=False)
                keys.pop("max_drop", None)
        model, recipe = copy_model(self.contest.baseline), self.contest.variant(policies, 0, Path()).recipe
        scheduler = self.experiment.scheduler(model, recipe.train, recipe.schedule)
        scheduler.begin_step()
        scheduler.finish()
        return model.eval()

    def _enter(self, name: str, allocation: Allocation, epochs: float, share: float = 1.0) -> Candidate | None:
        policies = as_policies(self.landscape, allocation, self.quantize, epochs > 0)
        if epochs:
            policies += self.recovery.policies()
            name += f", {epochs:g} epoch{'s' * (epochs != 1)}"
        if (candidate := self.contest.enter(name, policies, epochs, share)) and epochs:
            training = max(candidate.seconds - self._overhead, candidate.seconds / 3)
            self.recovery.observe(training, epochs, self.landscape.share_of_macs(allocation))
        elif candidate:
            self._overhead = candidate.seconds
        return candidate

    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _epochs_for(self, allocation: Allocation, attempts: int, wanted: float | None = None) -> float:
        """With what is left shared among so many attempts. Training for much less than the overhead would not pay."""
        seconds = 0.9 * self._seconds_left() / attempts - self._overhead
        macs = self.landscape.share_of_macs(allocation)
        return self.recovery.affordable(seconds if seconds > self._overhead / 2 else 0, macs, wanted)


def _usage(limits: dict[str, float], figures: dict[str, float]) -> float:
    return max(figures[key] / limit for key, limit in limits.items())
