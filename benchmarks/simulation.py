"""The search's strategy on simulated models and clocks, and what each of its rules is worth.

A simulated model loses a power of its gain in speed, with noise. Each stage of a trial takes a fixed time.
"""

import math
import random
import statistics
from dataclasses import dataclass, replace

from compress.answers.evaluation import Drop
from compress.optimizing.goal import Goal
from compress.optimizing.state import Situation
from compress.optimizing.strategy import next_trial
from compress.optimizing.trial import Candidate, Trial
from compress.optimizing.tuning import Tuning
from compress.reporting.tables import table

_MOST_TRIALS = 60


@dataclass(frozen=True)
class World:
    """A model on a machine. Times are in seconds, and drops in points."""

    share_at_one_point: float = 0.5
    """Pruning to this share of the latency loses one point, without training."""
    growth: float = 2.5
    smallest_share: float = 0.02
    noise: float = 0.0
    quick_drop: float = 0.2
    careful_drop: float = 0.1
    int8_speedup: float = 3.0
    drop_after_training: float = 0.5
    most_steps: int = 0
    only_fine_tunes: bool = True
    seconds_a_step: float = 0.5
    prune: float = 15
    quantize: float = 15
    export: float = 25
    seed: int = 0

    def result_of(self, trial: Trial) -> Candidate:
        shares = {key: max(share, self.smallest_share) for key, share in trial.shares.items()}
        share = min(shares.values(), default=1)
        steps = min(self.most_steps, trial.training_seconds / (self.seconds_a_step * (0.25 + 0.75 * share)))
        lost = ((1 / share - 1) / (1 / self.share_at_one_point - 1)) ** self.growth
        lost *= self.drop_after_training ** (steps / (steps + 200))
        lost *= random.Random(f"{self.seed} {share} {steps}").lognormvariate(0, self.noise)
        seconds = {"prune": self.prune if shares else 0, "train": steps * self.seconds_a_step * (0.25 + 0.75 * share)}
        candidate = Candidate(str(trial), trial, None, shares, steps / 100, seconds)
        if trial.exports:
            is_float, is_quick = trial.precision == "float", trial.precision == "quick"
            is_float |= trial.precision == "weights only"
            lost += 0 if is_float else self.quick_drop if is_quick else self.careful_drop
            seconds |= {"quantize": 0 if is_float else self.quantize / (2 if is_quick else 1), "export": self.export}
            kept = 0.1 + 0.9 * share  # A tenth of each figure can't be pruned.
            latency, size = 1 if is_float else 1 / self.int8_speedup, 4 if trial.precision == "float" else 1
            candidate.file, candidate.figures = (
                "file",
                {"latency_ms": latency * kept, "bytes": size * kept, "macs": kept},
            )
        candidate.drop = Drop(lost, None, None, 500, "measured", lost, lost, 90 - lost, lost)
        return candidate

    def search(self, goal: Goal, seconds: float, tuning: Tuning | None = None) -> list[Candidate]:
        """Return the history. A trial that would end far beyond the deadline is lost."""
        situation = self.situation(goal)
        history = [self.result_of(Trial())]
        while trial := next_trial(history, seconds - spent(history), situation, tuning):
            assert len(history) < _MOST_TRIALS, "the strategy does not end"
            candidate = self.result_of(trial)
            if spent([*history, candidate]) - candidate.seconds_of("export") > seconds:
                break
            history.append(candidate)
        return history

    def situation(self, goal: Goal) -> Situation:
        return Situation(
            goal, most_steps=self.most_steps, seconds_a_step=self.seconds_a_step, only_fine_tunes=self.only_fine_tunes
        )


def spent(history: list[Candidate]) -> float:
    return sum(sum(each.seconds.values()) for each in history)


def best_of(history: list[Candidate], goal: Goal) -> Candidate | None:
    best = None
    for candidate in history:
        best = candidate if goal.prefers(candidate, best) else best
    return best


def random_world(seed: int) -> World:
    draw = random.Random(seed)
    retrains = draw.random() < 0.3
    return World(
        share_at_one_point=draw.uniform(0.3, 0.95),
        growth=draw.uniform(1.2, 4),
        noise=draw.choice([0.1, 0.3]),
        quick_drop=(quick := draw.lognormvariate(-1.2, 0.8)),
        careful_drop=quick * draw.uniform(0.3, 1),
        drop_after_training=0.003 if retrains else draw.uniform(0.3, 1),
        most_steps=draw.choice([0, 20_000]) if not retrains else 20_000,
        only_fine_tunes=not retrains,
        seconds_a_step=draw.uniform(0.05, 1),
        prune=draw.uniform(3, 30),
        quantize=draw.uniform(3, 25),
        export=draw.uniform(8, 30),
        seed=seed,
    )


def mean_speedup(seconds: float, tuning: Tuning, worlds: int = 400) -> float:
    goal, logarithms = Goal(max_drop=1), []
    for world in map(random_world, range(worlds)):
        best = best_of(world.search(goal, seconds, tuning), goal)
        assert best
        logarithms.append(-math.log(best.figures["latency_ms"]))
    return math.exp(statistics.mean(logarithms))


ABLATIONS = {
    "as it is": {},
    "export only at the end": {"good_use": math.inf},
    "export every accurate model": {"good_use": -math.inf},
    "aim at the whole bound": {"aimed_use": 0.999},
    "a drop in proportion to the gain": {"growth": 1},
    "no hope in careful int8": {"careful_drop": 1},
    "no hope in gentle training": {"drop_after_training": 0.999},
    "no bold first retraining": {"gain_of_retraining": 0.9},
    "no early retraining": {"screens_before_retraining": 99},
    "one long training": {"trained_attempts": 1},
}

if __name__ == "__main__":
    times = (150, 300, 1200)
    rows = [
        [name, *(mean_speedup(each, replace(Tuning(), **keys)) for each in times)] for name, keys in ABLATIONS.items()
    ]
    print(table(["mean speedup", *(f"{each} s" for each in times)], rows))
