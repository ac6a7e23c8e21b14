"""The constants of the search strategy. Each is marked as measured or as a guess."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tuning:
    first_share_with_targets: float = 0.6
    """The first pruned trial keeps this share of the latency. Measured: DistilBERT on SST-2 can spare that much."""
    first_share_without_targets: float = 0.8
    """The first share for data without targets, where the drop is estimated and tends to be too high. A guess."""
    aimed_use: float = 0.85
    """A pruned trial aims at a drop of this fraction of (bound - quantization drop). A guess."""
    good_use: float = 0.6
    """A screened model that uses at least this share of the bound is exported at once. A guess."""
    least_gain: float = 0.97
    """A new trial must be predicted to be at least 3% faster. Measured: two timings of one file differ by as much."""
    growth: float = 2.0
    """Extrapolation assumes that drop ∝ gain^growth, where gain = 1 / share - 1. A guess."""
    longest_stride: float = 2.0
    """A trial aims at no more than this multiple of the largest gain in speed so far.

    Measured: DistilBERT's drop rises a thousandfold over a sixfold gain, so a drop near zero says little about where
    the bound lies.
    """
    careful_drop: float = 0.5
    """Careful int8 is expected to lose this share of what quick int8 has lost. A guess."""
    hopeless_drop: float = 10
    """If quick int8 loses this multiple of the bound, an encoder-decoder skips careful int8. A guess."""
    embedding_allowance: float = 0.1
    """4-bit embeddings save no time, so they may cost only this share of the bound. A guess."""

    first_int8_time: float = 2.5
    """The first int8 file takes up to this many times as long as the float model's export. Measured on DistilBERT."""
    careful_time: float = 2.0
    """Careful quantization takes this many times as long as quick quantization. A guess."""
    first_pruning_time: float = 1.5
    """The first pruned trial also scores the channels, and takes this many times as long as quick int8. A guess."""
    time_margin: float = 0.9
    """Plans use this share of the time that is left. A guess."""

    drop_after_training: float = 0.6
    """Fine-tuning is expected to leave this fraction of a drop. A guess."""
    gain_of_retraining: float = 0.35
    """The first retrained trial aims at this fraction of the latency that is reachable without training.

    Measured on ResNet-20 with Fashion-MNIST.
    """
    screens_before_retraining: int = 2
    """Retraining gains far more than refitting, so it starts after this many pruned trials. A guess."""
    trained_attempts: int = 3
    """The time for training is shared among at most this many trials. A guess."""
    fewest_steps: int = 20
    """Training for fewer steps than this is not worth starting. A guess."""
    retraining_steps: int = 400
    """At least this many steps at a high rate count as retraining. Measured on ResNet-20 with Fashion-MNIST."""
    fixed_effort: float = 0.25
    """This fraction of an unpruned training step's time is overhead that pruning does not reduce. A guess."""

    margins: dict[str, float] = field(default_factory=lambda: {"bytes": 0.98, "macs": 1.0, "latency_ms": 0.92})
    """Trials aim at this fraction of each limit, as training changes where the zeros are and timings vary. A guess."""
    close_enough: float = 0.95
    """A file that fits, and reaches this fraction of an aim, is not corrected further. A guess."""
    most_corrections: int = 5
    """At most this many untrained files are made to find the size that meets the limits. A guess."""


FOR_DECODERS = Tuning(first_share_with_targets=0.9, margins={"bytes": 0.998, "macs": 1.0, "latency_ms": 0.92})
"""The constants for decoders.

Measured on SmolLM2: 4 bits save 10% of the time within 1% of perplexity, and a file's size is predictable.
"""
