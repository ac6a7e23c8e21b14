"""The conditions on the free axes that torch assumed during an export, and the sizes that violate them.

A file records only the path that the example took through the model's code. torch records the sizes for which that path
holds, as guards, but ONNX has no place for them, so the file runs on any size.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import sympy  # type: ignore[import-untyped]
import torch

from compress.exporting.interface import FreeAxes

Sizes = dict[str, int]
"""The size of each free axis, by its label."""
_NEARBY = 34
_ROUND = 32
_LARGEST_SIZE = 2**20
_MOST_REGIONS = 8


@dataclass(frozen=True)
class Assumptions:
    conditions: Sequence[Any] = ()
    """sympy's relations between the labels of the free axes."""

    @classmethod
    def of(cls, program: torch.export.ExportedProgram, axes: FreeAxes) -> Self:
        """Read the program's size ranges and its other guards, such as `length % 2 == 0` or `height == width`."""
        inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")[-len(axes) :]]
        sizes = [
            (_symbol(label), tensor.shape[axis].node)
            for tensor, labels in zip(inputs, axes.values(), strict=True)
            for axis, label in labels.items()
            if isinstance(tensor.shape[axis], torch.SymInt)
        ]
        if not sizes:
            return cls()
        shapes = sizes[0][1].shape_env
        found = [sympy.Eq(label, size.expr) for label, size in sizes]
        for size, bounds in program.range_constraints.items():
            found.append(sympy.Ge(size, bounds.lower))
            if isinstance(bounds.upper, sympy.Integer):
                found.append(sympy.Le(size, bounds.upper))
        found += [guard.expr for guard in shapes.guards]
        found += [claim.expr for claims in shapes.deferred_runtime_asserts.values() for claim in claims]
        labelled = {size.expr: label for label, size in reversed(sizes) if size.expr.is_Symbol}
        known = {label for label, _ in sizes}
        renamed = dict.fromkeys(shapes.replace(condition).xreplace(labelled) for condition in found)
        return cls([each for each in renamed if each.free_symbols and each.free_symbols <= known])

    def broken_by(self, sizes: Sizes) -> list[Any]:
        return [condition for condition in self.conditions if not _holds(condition, sizes)]

    def hold_for(self, sizes: Sizes) -> bool:
        return all(_holds(condition, sizes) for condition in self.conditions)

    def _about(self, labels: Sequence[str], start: Sizes) -> "Assumptions":
        """Return the conditions that hold at `start` and that depend on these axes."""
        symbols = set(map(_symbol, labels))
        return Assumptions([each for each in self.conditions if each.free_symbols & symbols and _holds(each, start)])

    def counterexamples(self, labels: Sequence[str], start: Sizes) -> Iterator[Sizes]:
        """Yield sizes that violate conditions, found by growing or shrinking these axes together.

        Sizes that violate the same conditions form a region. Each region gives its nearest size, and a round one
        further in, because the model may take only round sizes, and two branches may agree at their boundary.
        """
        relevant, regions = self._about(labels, start), dict[tuple[Any, ...], list[int]]()
        for step in relevant._steps([start[label] for label in labels]):
            if broken := tuple(relevant.broken_by(grown(start, labels, step))):
                regions.setdefault(broken, []).append(step)
        for broken in sorted(regions, key=len)[:_MOST_REGIONS]:
            nearest, *others = regions[broken]
            further = [step for step in others if step % _ROUND == 0] or others[:_NEARBY][-1:]
            for step in (nearest, *further[:1]):
                yield grown(start, labels, step)

    def largest_step(self, labels: Sequence[str], start: Sizes, at_most: int) -> int:
        """Return how far these axes can grow together within the conditions, which may be 0."""
        relevant = self._about(labels, start)
        steps = [step for step in relevant._steps([start[label] for label in labels]) if 0 < step < at_most]
        return next((step for step in (at_most, *reversed(steps)) if relevant.hold_for(grown(start, labels, step))), 0)

    def _steps(self, sizes: list[int]) -> list[int]:
        """Return size changes to try, smallest first: near the example, near each constant, and exponentially far."""
        constants = {abs(int(number)) for each in self.conditions for number in each.atoms(sympy.Integer)}
        targets = {1, 2} | {constant + offset for constant in constants for offset in (-1, 0, 1)}
        steps = {target - size for target in targets for size in sizes} | set(range(-_NEARBY, _NEARBY))
        steps |= {sign * factor * 2**power for sign in (-1, 1) for factor in (2, 3) for power in range(5, 20)}
        return sorted((step for step in steps if 0 < min(sizes) + step <= _LARGEST_SIZE), key=lambda n: (abs(n), n))


def grown(sizes: Sizes, labels: Sequence[str], step: int) -> Sizes:
    return sizes | {label: sizes[label] + step for label in labels}


def describe(conditions: Sequence[Any]) -> str:
    """Format the three shortest conditions as a Python expression."""
    texts = [f"{each.lhs} {each.rel_op} {each.rhs}" if each.is_Relational else str(each) for each in conditions]
    return " and ".join(text[:120] for text in sorted(dict.fromkeys(texts), key=len)[:3])


def _symbol(label: str) -> Any:
    return sympy.Symbol(label, integer=True, positive=True)


def _holds(condition: Any, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(condition.xreplace({each: sympy.Integer(sizes[each.name]) for each in condition.free_symbols}))
    except (ZeroDivisionError, AssertionError, TypeError):  # At this size, an inner axis is empty or negative.
        return False
