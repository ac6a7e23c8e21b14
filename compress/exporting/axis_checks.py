"""Checking that a file is right along its free axes, at every size that its model takes."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import nn

from compress.config.exporting import ExportSettings
from compress.core.inputs import Inputs, named_inputs, shapes_of, tensors_in, with_tensors
from compress.core.modules import predict, relative_error
from compress.core.padding import with_all_tokens_real
from compress.core.probes import probe, runs_on
from compress.core.signature import Signature
from compress.core.state import is_quantized
from compress.exporting.assumptions import Assumptions, Sizes, describe, grown
from compress.exporting.comparison import FLOAT_TOLERANCE
from compress.exporting.errors import Check
from compress.exporting.interface import free_axes
from compress.exporting.replacing import calls_at_other_sizes
from compress.exporting.runtime import OnnxModel
from compress.exporting.writer import whole_model
from compress.graph.proxy import GuardError, ignoring_guards
from compress.graph.rewritten import Rewritten
from compress.quantization.quantized import quantizers_of

log = logging.getLogger(__name__)
_LONGEST_AXIS, _MOST_VALUES = 2**13 + 64, 2**23
"""The longest axis and the most values of a checked input. Larger ones would take too much time and memory."""
_LONG_TEXT, _TOKENS_TIMES_PARAMETERS = 1024, 2**33
"""Text is checked at this length, or at less for a large model."""
_TRIES = 6
Compare = Callable[[str, Inputs], Check]
"""A function that compares the file and the model on inputs. It raises the model's error if the model refuses them."""


@dataclass
class AxisCheck(Check):
    """A check that failed because of a size. The file might pass with that axis fixed."""


class AxisChecker:
    """Compares a file with its model at other sizes of the free axes than the example's."""

    def __init__(self, model: nn.Module, example: Inputs, settings: ExportSettings, assumptions: Assumptions) -> None:
        self.model, self.whole, self.settings, self.assumptions = model, whole_model(model), settings, assumptions
        self.axes = free_axes(self.whole, probe(self.whole, example, settings.batch or 2, lengths=False), settings)
        self.inputs = with_all_tokens_real(self.whole, probe(self.whole, example, settings.batch or 1, lengths=False))
        self.start = self._sizes_of(self.inputs)

    def fixed_axis(self, file: OnnxModel, inputs: Inputs) -> AxisCheck | None:
        """Return a failed check if an axis should be free, but has a single size in the file or in the model."""
        for given, labels in zip(file.inputs, self.axes.values(), strict=True):
            for axis, label in labels.items():
                if isinstance(size := given.shape[axis], int):
                    detail = f"the model's code fixes it at {size}. Use x.size({axis}) there, or {self._fix([label])}"
                    return AxisCheck(f"the {label} axis is free", False, detail)
        detail = f"the model's code fixes it. Use x.size(0) there, or {self._fix(['batch'])}"
        return None if runs_on(self.model, inputs) else AxisCheck("the batch axis is free", False, detail)

    def check(self, compare: Compare) -> list[Check]:
        """Compare at sizes that violate torch's assumptions, and at large sizes that satisfy them."""
        inner = [label for label in self.start if label != "batch"]
        directions = [[label] for label in self.start]
        if len(inner) > 1:
            directions.append(inner)
        outside = [sizes for labels in directions for sizes in self.assumptions.counterexamples(labels, self.start)]
        found = [self._compare_at(sizes, compare) for sizes in outside if self._is_affordable(sizes)]
        for labels in directions:
            if labels != ["batch"]:
                attempts = (self._compare_at(sizes, compare) for sizes in islice(self._larger(labels), _TRIES))
                found.append(next(filter(None, attempts), None))
        checks = [check for check in found if check]
        if failed := [check for check in checks if not check.passed]:
            return failed[:1]
        self._warn_of_unchecked(outside)
        return checks[-1:]

    def blame(self, check: Check, inputs: Inputs) -> AxisCheck:
        """Turn a check that failed at other sizes than the example's into one that says which sizes are valid."""
        sizes = self._sizes_of(inputs)
        broken = self.assumptions.broken_by(sizes)
        changed = [label for label in sizes if label != "batch" and sizes[label] != self.start[label]] or ["batch"]
        holds = (
            f"the file is correct only for {describe(broken)}" if broken else "the file is correct only for some sizes"
        )
        detail = (
            f"{holds}, but the model also takes {shapes_of(inputs)}, where the two differ: {check.detail}. Export with "
            f"an example of the sizes that you need, remove the branch on the size from the model's code, or "
            f"{self._fix(changed)}"
        )
        return AxisCheck(f"the {changed[0]} axis is free", False, detail)

    def breaks_assumptions(self, inputs: Inputs) -> bool:
        return not self.assumptions.hold_for(self._sizes_of(inputs))

    def _fix(self, labels: list[str]) -> str:
        if labels == ["batch"]:
            return "fix the batch size with export.batch"
        names = [name for name, own in self.axes.items() if set(own.values()) & set(labels)]
        return f"fix the size with export.free_axes: {{{', '.join(f'{name}: []' for name in names)}}}"

    def _sizes_of(self, inputs: Inputs) -> Sizes:
        named = named_inputs(self.whole, inputs)
        return {label: named[name].shape[axis] for name, own in self.axes.items() for axis, label in own.items()}

    def _resized(self, sizes: Sizes) -> Inputs:
        named = named_inputs(self.whole, self.inputs)
        for name, labels in self.axes.items():
            for axis, label in labels.items():
                named[name] = named[name].index_select(axis, torch.arange(sizes[label]) % named[name].shape[axis])
        return with_tensors(self.inputs, named.values())

    def _is_affordable(self, sizes: Sizes) -> bool:
        values = float(max(tensor.numel() for tensor in tensors_in(self.inputs)))
        for label, size in sizes.items():
            values *= size / self.start[label]
        is_near = all(size <= 2 * self.start[label] for label, size in sizes.items())
        return is_near or (values <= _MOST_VALUES and max(sizes.values()) <= _LONGEST_AXIS)

    def _larger(self, labels: list[str]) -> Iterator[Sizes]:
        """Yield sizes within the assumptions, from large to small, since a model may have a limit of its own."""
        size = step = min(self.start[label] for label in labels)
        if all(label.endswith("length") for label in labels):
            parameters = sum(parameter.numel() for parameter in self.whole.parameters())
            step = min(_LONG_TEXT, _TOKENS_TIMES_PARAMETERS // max(parameters, 1)) - size
        while step > 0 and (step := self.assumptions.largest_step(labels, self.start, step)):
            yield grown(self.start, labels, step)
            step = (size + step) // 2 - size

    def _compare_at(self, sizes: Sizes, compare: Compare) -> Check | None:
        """Compare the file and the model at these sizes. Return None if the model itself refuses them."""
        inputs = self._resized(sizes)
        name = f"at {', '.join(f'{label} {size}' for label, size in sizes.items())}"
        try:
            check = compare(name, inputs)
        except GuardError:
            if not self._own_code_differs(inputs, sizes):
                return None
            check = Check(name, False, "its code takes another branch than the one that was compressed")
        except Exception:  # a model refuses inputs in any way that it likes
            return None
        return check if check.passed else self.blame(check, inputs)

    def _own_code_differs(self, inputs: Inputs, sizes: Sizes) -> bool:
        """Tell whether the model's code accepts inputs that its graph's guard refuses, and gives other outputs.

        The file has no guard, so it would silently give the graph's outputs.
        """
        with ExitStack() as modes:
            if is_quantized(self.whole):
                modes.enter_context(quantizers_of(self.whole).as_original())
            with _running_own_code(self.whole):
                if failure := _place_of_failure(self.model, inputs):
                    # A thinned model's own code fails at any size if it hard-codes a width. Unless it refuses these
                    # inputs earlier, nothing shows that the branches agree. Size 1 is exempt, since libraries take
                    # shortcuts there.
                    is_single = any(size == 1 != self.start[label] for label, size in sizes.items())
                    return failure == _place_of_failure(self.model, self.inputs) and not is_single
                own = predict(self.model, inputs)
            with ignoring_guards():
                return not runs_on(self.model, inputs) or (
                    relative_error(predict(self.model, inputs), own) > FLOAT_TOLERANCE
                )

    def _warn_of_unchecked(self, outside: list[Sizes]) -> None:
        tried = {each for sizes in outside if self._is_affordable(sizes) for each in self.assumptions.broken_by(sizes)}
        if untried := [each for sizes in outside for each in self.assumptions.broken_by(sizes) if each not in tried]:
            log.warning(f"The file is known to be right only for {describe(untried)}. Larger inputs were not checked.")


@dataclass
class PortChecker:
    """Takes the place of `AxisChecker` for an imported model, whose file decides which axes are free.

    Such a model has no Python code that could branch on a size, so one other size for each axis is enough.
    """

    model: nn.Module
    signature: Signature
    example: Inputs

    def fixed_axis(self, file: OnnxModel, inputs: Inputs) -> None:
        return None

    def breaks_assumptions(self, inputs: Inputs) -> bool:
        return False

    def check(self, compare: Compare) -> list[Check]:
        calls = calls_at_other_sizes(self.model, self.signature, self.example)
        return [compare(f"at the sizes {shapes_of(call)}", call) for call in calls]

    def blame(self, check: Check, inputs: Inputs) -> Check:
        return check


@contextmanager
def _running_own_code(model: nn.Module) -> Iterator[None]:
    rewritten = Rewritten.of(model)
    modules = [model.get_submodule(path) for path in rewritten.paths] if rewritten else []
    graphs = [vars(module).pop("forward") for module in modules]
    try:
        yield
    finally:
        for module, graph in zip(modules, graphs, strict=True):
            vars(module)["forward"] = graph


def _place_of_failure(model: nn.Module, inputs: Inputs) -> list[tuple[str, int | None]]:
    """Return the traceback's lines if the model fails on these inputs, or an empty list if it runs."""
    try:
        predict(model, inputs)
    except Exception as error:  # a model refuses inputs in any way that it likes
        return [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    return []
