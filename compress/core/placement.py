"""The types of a *placement*, which says where a model's quantizers are. It is plain data, which checkpoints store."""

from typing import Any, NotRequired, TypedDict

StoredGrid = list[Any]
"""The lowest integer, the highest integer, and whether the grid is symmetric (has no zero point)."""
_HIGHEST_OF_FOUR_BITS = 7


class LayerPlacement(TypedDict):
    """How one call of a layer is quantized."""

    weight: str
    """The name of the weight."""
    grid: StoredGrid
    per_channel: bool
    group_size: int | None
    norm: str | None
    """The key of the batch norm that is folded into the layer."""
    source: str | None
    """The key of the activation whose integers the layer reads. It is None without a static input range."""
    result: NotRequired[str | None]
    """The key of the activation that a convolution's output is quantized to."""
    dynamic: NotRequired[bool]
    """Whether the input's range is taken at run time."""
    tied: bool
    """Whether another call reads the same weight."""
    shares_scales: NotRequired[bool]
    """Whether all calls of a tied weight use the same scales."""
    smoothed: NotRequired[int]
    """The number of input channels that have a smoothing factor."""


class ActivationPlacement(TypedDict):
    """How one value of the graph is quantized."""

    grid: StoredGrid
    useful: list[float]
    """The lowest and the highest value that its readers can tell apart. The range is clipped to these."""
    readers: list[str] | None
    """The keys of the layers that read the quantized value. None means that all its readers do."""
    rule: NotRequired[dict[str, Any]]
    """The `ActivationRule` that sets the range. Without one, the policy's observer sets it."""
    smoothed: NotRequired[int]
    """The number of channels that have a smoothing factor."""


class Placement(TypedDict):
    """The placement of `quantize`. Its keys are those of the graph's nodes."""

    target: str
    layers: dict[str, LayerPlacement]
    activations: dict[str, ActivationPlacement]
    repeats: dict[str, str]
    """The values that stay on an earlier quantizer's grid, each with that quantizer's key."""
    hardswishes: list[str]
    silus: list[str]
    """These two list the activation functions that run in integers."""
    recurrent: list[str]
    """The names of the recurrent layers' weights, which are rounded in place."""


class RoundedModule(TypedDict):
    """How `fake_quantize` rounds one layer."""

    weight: str
    grid: StoredGrid
    bits: int | None
    bias_bits: int | None


class ModulePlacement(TypedDict):
    """The placement of `fake_quantize`. Its keys are module names, so it needs no graph."""

    target: str
    method: dict[str, Any]
    """The policy's keys that apply to all modules."""
    layers: dict[str, RoundedModule]
    activations: dict[str, int]
    """The bits of each module's output."""


AnyPlacement = Placement | ModulePlacement


def fits_four_bits(layer: LayerPlacement | RoundedModule) -> bool:
    _, highest, _ = layer["grid"]
    return bool(highest <= _HIGHEST_OF_FOUR_BITS)
