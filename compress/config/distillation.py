"""The keys of the `distill` policy."""

from typing import Annotated, Literal

from pydantic import Field

from compress.config.schema import OneOrMany, Positive, Settings, Share


class FeatureMatch(Settings):
    student: str
    """The name of a module of the student."""
    teacher: str | None = None
    """The teacher's module whose output it imitates. Default: the same name."""
    weight: Positive = 1.0
    """The factor of this term in the loss."""
    adapter: bool = True
    """Learn a linear map from the student's channels to the teacher's. Turn it off where they are the same channels,
    as in a pruned copy of the teacher."""


class DistillSettings(Settings):
    teacher: Annotated[list[str], Field(min_length=1), OneOrMany] | None = None
    """`baseline`, `teacher` (the recipe's block), a checkpoint or a pretrained model's name; a list is an ensemble.
    Default: the recipe's `teacher` if it has one, else `baseline`."""
    temperature: Positive | None = None
    """Softens both sets of logits, where the answer consists of logits. Default: 2."""
    weight: Share = 0.5
    """The teacher's share of the loss; the labels get the rest."""
    distance: Literal["mse", "l1"] | None = None
    """Match the outputs by this plain distance. Default: the loss that suits the [answer](answers.md)."""
    features: list[FeatureMatch] = []
    """Inner layers to match too, by default through a learned adapter that is never exported."""
    cache: bool = True
    """Cache the teacher's outputs wherever inputs repeat exactly."""
