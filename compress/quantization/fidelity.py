"""A sanity check of a quantized model's outputs, for callers that get no report that would show a loss."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from compress.core.inputs import Inputs
from compress.core.modules import predict
from compress.core.padding import real_tokens, without_padding
from compress.core.samples import Samples

log = logging.getLogger(__name__)
_INPUTS = 16
_LARGEST_ERROR = 0.3
"""A warning is given above this RMS error, relative to the outputs' standard deviation.

Working int8 models stay well below it.
"""


@contextmanager
def warning_of_damage(samples: Samples) -> Iterator[None]:
    """Warn if the `with` block changes the model's outputs on a few calibration inputs by too much."""
    inputs = next(samples.inputs(limit=_INPUTS))
    before = _real_outputs(samples, inputs)
    yield
    pairs = zip(before, _real_outputs(samples, inputs), strict=True)
    # A detector's lists of boxes may change their length, and can't be compared like this.
    errors = [_error(old, new) for old, new in pairs if old.shape == new.shape and old.numel() > 1 and old.std() > 0]
    if (worst := max(errors, default=0)) > _LARGEST_ERROR:
        log.warning(
            f"The quantized model's outputs are off by {worst:.0%} of their spread on the calibration data. Quantize a "
            "fresh copy with `max_drop`, which keeps the layers that lose most in float, or name those in `exclude`."
        )


def _real_outputs(samples: Samples, inputs: Inputs) -> list[Tensor]:
    masks = real_tokens(samples.model, inputs)
    outputs = [each for each in predict(samples.model, inputs) if each.is_floating_point()]
    return [without_padding(each, masks).float() for each in outputs]


def _error(old: Tensor, new: Tensor) -> float:
    return float(((new - old).square().mean().sqrt() / old.std()).nan_to_num(nan=float("inf")))
