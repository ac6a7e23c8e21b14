"""The numbers that the strategy goes by. Each is marked as measured or as a guess."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tuning:
    first_share_with_targets: float = 0.6
    """The first pruned trial keeps this share of the latency. Measured: DistilBERT on SST-2 can spare that much."""
    first_share_without_targets: float = 0.8
    """The same where the drop is estimated, which errs high. A guess."""
    aimed_use: float = 0.85
    """A pruned trial aims to use this share of what quantization leaves of the bound. A guess."""
    good_use: float = 0.6
    """A screened model that uses at least this share of the bound is exported at once. A guess."""
    least_gain: float = 0.97
    """A new trial must be predicted to be at least 3% faster. Measured: two timings of one file differ by as much."""
    growth: float = 2.0
    """Beyond the trials so far, the drop is taken to grow as this power of the gain in speed. A guess."""
    longest_stride: float = 2.0
    """A trial aims at no more than this many times the largest gain in speed so far. Measured: DistilBERT's drop
    rises a thousandfold within six times the gain, so a drop near zero says little about where the bound lies.
    """
    careful_drop: float = 0.5
    """Careful int8 is expected to lose this share of what quick int8 has lost. A guess."""
    embedding_allowance: float = 0.1
    """4-bit embeddings save no time, so they may cost only this share of the bound. A guess."""

    careful_time: float = 2.0
    """Careful quantization takes this many times as long as quick quantization. A guess."""
    first_pruning_time: float = 1.5
    """The first pruned trial also scores the channels, and takes this many times as long as quick int8. A guess."""
    time_margin: float = 0.9
    """Plans use this share of the time that is left. A guess."""

    drop_after_training: float = 0.6
    """Gentle training is expected to leave this share of a drop. A guess."""
    gain_of_retraining: float = 0.35
    """The first retrained trial aims at this share of the latency that is reachable without training. Measured on
    ResNet-20 with Fashion-MNIST.
    """
    screens_before_retraining: int = 2
    """Retraining gains far more than refitting, so it starts after this many pruned trials. A guess."""
    trained_attempts: int = 3
    """The time for training is shared among at most this many trials. A guess."""
    fewest_steps: int = 20
    """Shorter training is not worth starting. A guess."""
    retraining_steps: int = 400
    """With at least this many steps at a high rate, a model learns anew. Measured on ResNet-20 with Fashion-MNIST."""
    fixed_effort: float = 0.25
    """A training step takes this share of the unpruned model's time, however few MACs are left. A guess."""

    margins: dict[str, float] = field(default_factory=lambda: {"bytes": 0.98, "macs": 1.0, "latency_ms": 0.92})
    """Trials aim at this share of each limit, as training moves the zeros about and timings scatter. A guess."""
    close_enough: float = 0.95
    """A file that uses this share of an aim is not corrected further. A guess."""
    most_corrections: int = 5
    """At most this many untrained files are made to find the size that meets the limits. A guess."""


FOR_DECODERS = Tuning(first_share_with_targets=0.9, margins={"bytes": 0.998, "macs": 1.0, "latency_ms": 0.92})
"""Measured on SmolLM2: 4 bits save a tenth of the time within 1% of perplexity, and a file's size is predictable."""
