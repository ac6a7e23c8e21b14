"""The search's state as derived from its history: which precision to use, and how long further trials will take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from compress.optimizing.goal import Goal
from compress.optimizing.trial import WEIGHTS_ONLY, Candidate, Precision, Trial
from compress.optimizing.tuning import Tuning


@dataclass(frozen=True)
class Situation:
    """The facts about a search that stay the same from trial to trial."""

    goal: Goal
    has_targets: bool = True
    has_large_embeddings: bool = False
    most_steps: int = 0
    """The number of training steps in the recipe's epochs. Zero disables training."""
    seconds_a_step: float = 1.0
    """A rough estimate of the time of one training step of the unpruned model."""
    only_fine_tunes: bool = True
    """Whether the learning rate is low enough that training only fine-tunes, and does not retrain."""
    in_float16: bool = False
    generates: bool = False
    is_decoder: bool = False
    can_merge_padding: bool = False


@dataclass(frozen=True)
class SearchState:
    """A search at one moment. The first candidate of the history is the float file."""

    history: Sequence[Candidate]
    seconds_left: float
    situation: Situation
    tuning: Tuning

    @property
    def goal(self) -> Goal:
        return self.situation.goal

    def result_of(self, trial: Trial) -> Candidate | None:
        return next((each for each in self.history if each.trial == trial), None)

    @cached_property
    def precision(self) -> Precision:
        """The precision for pruned trials. Until it is decided, this is the next one to try on the unpruned model."""
        goal = self.goal
        if self.situation.in_float16:
            return "float16"
        if goal.limits.keys() == {"macs"}:
            return "float"
        if self._pays_to_mix():
            return "slow in float"
        ladder: list[Precision] = ["quick", "careful"]
        quick, careful = self.result_of(Trial("quick")), self.result_of(Trial("careful"))
        if self.situation.is_decoder:
            ladder = ["in groups"]
        elif self.situation.generates:
            ladder.append("in groups")
            # Calibration can't make up for outliers that ruin a range for the whole tensor, as T5's do. Groups can.
            if quick and quick.adjusted_drop > self.tuning.hopeless_drop * goal.bound:
                ladder.remove("careful")
        elif 0 < goal.bound < float("inf"):
            ladder.append("sensitive in float")
        if "quick" in ladder and careful:
            only_quick_is_accurate = quick and goal.is_accurate(quick) and not goal.is_accurate(careful)
            if not only_quick_is_accurate:
                ladder.remove("quick")
        for precision in ladder:
            if (found := self.result_of(Trial(precision))) is None:
                return precision
            if found.file and self.is_slower_than_float(found):
                return self._without_integer_arithmetic()
            if goal.is_accurate(found):
                return precision
        usual: Precision = "in groups" if self.situation.generates else "careful"
        found = self.result_of(Trial(usual))
        return usual if goal.limits and found and found.file else self._without_integer_arithmetic()

    def _without_integer_arithmetic(self) -> Precision:
        """Return the fallback precision for when int8 arithmetic is too slow or too inaccurate.

        It is weight-only int8 if that is accurate enough, since the file is still four times smaller. Under limits,
        files rank by accuracy alone, so it is float.
        """
        if self.goal.limits:
            return "float"
        for precision in WEIGHTS_ONLY:
            if (found := self.result_of(Trial(precision))) is None or self.goal.is_accurate(found):
                return precision
        return "float"

    def _pays_to_mix(self) -> bool:
        """Return whether int8 for only some layers is yet to be tried, or has beaten both int8 and float."""
        if (quick := self.result_of(Trial("quick"))) is None or not quick.slow_layers:
            return False
        if (mixed := self.result_of(Trial("slow in float"))) is None:
            return True
        if not self.goal.is_accurate(mixed):
            return False
        rivals = (each.figures["latency_ms"] for each in (quick, self.history[0]) if self.goal.is_accurate(each))
        return self.tuning.least_gain * mixed.figures["latency_ms"] < min(rivals, default=float("inf"))

    def is_slower_than_float(self, candidate: Candidate) -> bool:
        """Return whether the file is no faster than float.

        It is always false under a limit on bytes, which needs int8 at any speed, or if timings are not trusted.
        """
        if "bytes" in self.goal.limits or not self.goal.trusts_timings:
            return False
        return candidate.figures["latency_ms"] >= self.history[0].figures["latency_ms"]

    @property
    def final_precision(self) -> Precision:
        """The precision of later trials. Quick int8 only gives an early result, so careful int8 replaces it."""
        return "careful" if self.precision == "quick" else self.precision

    @property
    def unpruned(self) -> Candidate:
        found = self.result_of(Trial(self.precision))
        assert found
        return found

    @property
    def merged(self) -> Candidate | None:
        """The first file with merged padding that is accurate enough. Later files then merge theirs too."""
        return next((each for each in self.history if each.trial.merges_padding and self.goal.is_accurate(each)), None)

    @cached_property
    def pruned(self) -> list[Candidate]:
        return [each for each in self.history if each.trial.shares]

    @property
    def seconds_to_export(self) -> float:
        """The expected time to quantize, export and judge a model."""
        exported = [each for each in self.history if each.file and each.trial.precision == self.final_precision]
        if exported:
            return exported[-1].seconds_of("quantize", "export")
        return self.tuning.careful_time * self.unpruned.seconds_of("quantize") + self.unpruned.seconds_of("export")

    @property
    def seconds_to_screen(self) -> float:
        """The expected time to prune a model and to judge it in torch."""
        if times := [each.seconds_of("prune", "screen") for each in self.pruned if each.drop]:
            return max(times[-2:])  # The latest may have reused a pruned model, or have stopped early.
        return self.tuning.first_pruning_time * self.unpruned.seconds_of("quantize", "export")

    def has_time_for(self, seconds: float) -> bool:
        return seconds <= self.tuning.time_margin * self.seconds_left

    def training_seconds(self, attempts: int, share: float) -> float:
        """Return the training time for each of `attempts` trials, or 0 if it is too short to be worthwhile."""
        if self.situation.generates and not any(each.is_thinned for each in self.pruned):
            return 0  # Training comes before quantization, so without pruning it has nothing to recover.
        overhead = self.seconds_to_screen + self.seconds_to_export
        seconds = self.tuning.time_margin * self.seconds_left / attempts - overhead
        if seconds < overhead / 2 or not self.situation.most_steps:
            return 0
        return seconds if self._steps_in(seconds, share) >= self.tuning.fewest_steps else 0

    def retrains_in(self, seconds: float, share: float) -> bool:
        """Return whether `seconds` of training are enough to retrain a model with this share of the cost."""
        steps = min(self._steps_in(seconds, share), self.situation.most_steps)
        return not self.situation.only_fine_tunes and steps >= self.tuning.retraining_steps

    def _steps_in(self, seconds: float, share: float) -> float:
        effort = self.tuning.fixed_effort + (1 - self.tuning.fixed_effort) * share
        return seconds / (effort * self.situation.seconds_a_step)
