"""Making the translation of a fixed-batch file accept any batch size, which calibration and training need for speed.

Such a file has its batch size written into its reshapes. Running the steps on a larger batch shows where.
"""

import math
from typing import Any

import torch
from torch import Tensor

from compress.core.inputs import tensors_in
from compress.core.modules import relative_error, tolerance_for
from compress.importing.module import Subgraph
from compress.importing.program import Operand, Step

CALLS = 3
"""The larger test batch is this many times the file's own batch size."""


@torch.no_grad()
def free_batch(
    net: Subgraph, steps: list[Step], inputs: list[str], outputs: list[str], calls: list[list[Tensor]]
) -> bool:
    """Edit the steps in place to take any batch size. Return whether one joined batch matches the separate `calls`."""
    expected = [
        torch.cat(parts)
        for parts in zip(*(map(torch.atleast_1d, tensors_in(net(*each))) for each in calls), strict=True)
    ]
    small = dict(zip(inputs, calls[0], strict=True))
    joined = (torch.cat(parts) if parts[0].ndim else parts[0] for parts in zip(*calls, strict=True))
    large = dict(zip(inputs, joined, strict=True))
    try:
        for step in steps:
            small |= net.run_step(step, small)
            if step.kind == "operator" and step.name == "Reshape" and step.inputs[1].form == "constant":
                _free_reshape(step, small, large)
            elif step.kind == "operator" and step.name == "Concat":
                _free_concat(step, small, large)
            large |= net.run_step(step, large)
    except (RuntimeError, IndexError, ValueError):
        return False
    return relative_error([large[name] for name in outputs], expected) <= tolerance_for(expected)


def _batch_axis(name: str, small: dict[str, Any], large: dict[str, Any]) -> int | None:
    sizes = zip(small[name].shape, large[name].shape, strict=False)
    return next((axis for axis, (before, after) in enumerate(sizes) if before != after), None)


def _free_reshape(step: Step, small: dict[str, Any], large: dict[str, Any]) -> None:
    source, shape = step.inputs[0].content, list(small[step.outputs[0]].shape)
    if (axis := _batch_axis(source, small, large)) is None or not shape:
        return
    target = _axis_after_reshape(list(small[source].shape), axis, shape)
    written = step.inputs[1].content
    if axis == target == 0 and shape[0] == len(small[source]) and not step.options.get("allowzero"):
        step.inputs[1] = Operand("constant", [0, *written[1:]])  # This keeps a -1 for another axis that is free.
    else:
        step.inputs[1] = Operand("constant", [-1 if each == target else size for each, size in enumerate(shape)])


def _axis_after_reshape(before: list[int], axis: int, after: list[int]) -> int:
    """Return the new axis that holds the batch. The old one may hold heads or tokens too, and so may the new one."""
    low, high = math.prod(before[:axis]), math.prod(before[: axis + 1])
    in_front = [math.prod(after[:each]) for each in range(len(after))]
    if alone := [each for each, size in enumerate(after) if size == 1 and low <= in_front[each] <= high]:
        return alone[0]
    # The last axis has the features, so the batch joins the one before it.
    return min(sum(count <= low for count in in_front) - 1, max(len(after) - 2, 0))


def _free_concat(step: Step, small: dict[str, Any], large: dict[str, Any]) -> None:
    axes = {_batch_axis(name, small, large) for name in step.reads}
    if None in axes and len(axes) == 2:
        step.options["batch_axis"] = (axes - {None}).pop()
