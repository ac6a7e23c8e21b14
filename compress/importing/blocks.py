"""Finding the residual blocks in a program. Each becomes a module, so that it can be removed as a whole."""

from collections import defaultdict

from compress.importing.program import Operand, Step, values

_CLOSING = ("Relu", "Clip", "LayerNorm")
"""The operators that may follow the residual addition as the last step of a block."""
_WITH_WEIGHTS = ("Conv", "Linear")


def with_blocks(steps: list[Step], outputs: list[str]) -> list[Step]:
    """Return the steps with each block as one step. Where blocks are nested, only the innermost count."""
    finder, taken, blocks = _BlockFinder(steps, outputs), set[int](), dict[int, tuple[str, list[int]]]()
    found = filter(None, (finder.block_ending_in(index) for index, step in enumerate(steps) if step.name == "Add"))
    for source, members in sorted(found, key=lambda block: len(block[1])):
        if taken.isdisjoint(members):
            taken.update(members)
            blocks[members[-1]] = source, members
    grouped: list[Step] = []
    for index, step in enumerate(steps):
        if index in blocks:
            source, members = blocks[index]
            grouped.append(_block(sum(each.kind == "block" for each in grouped), source, [steps[n] for n in members]))
        elif index not in taken:
            grouped.append(step)
    return grouped


def _block(number: int, source: str, steps: list[Step]) -> Step:
    """Wrap these steps in a block step, whose first input is the source of the skip connection."""
    made = {name for step in steps for name in step.outputs}
    inputs = dict.fromkeys([source, *(name for step in steps for name in step.reads if name not in made)])
    return Step("block", str(number), values(*inputs), steps[-1].outputs, steps=steps)


class _BlockFinder:
    def __init__(self, steps: list[Step], outputs: list[str]) -> None:
        self.steps = steps
        self.makers = {name: index for index, step in enumerate(steps) for name in step.outputs}
        self.readers: dict[str, set[int]] = defaultdict(set, {name: {len(steps)} for name in outputs})
        for index, step in enumerate(steps):
            for name in step.reads:
                self.readers[name].add(index)

    def block_ending_in(self, last: int) -> tuple[str, list[int]] | None:
        """Return the input and the step indices of the block whose residual addition is step `last`, or None."""
        operands: list[Operand] = self.steps[last].inputs
        if self.steps[last].kind != "operator" or any(operand.form != "value" for operand in operands):
            return None
        source = min((operand.content for operand in operands), key=lambda name: self.makers.get(name, -1))
        members = self._between(source, last)
        if not any(self.steps[index].options.get("class", "").startswith(_WITH_WEIGHTS) for index in members):
            return None
        inner = (name for index in members - {last} for name in self.steps[index].outputs)
        if any(not self.readers[name] <= members for name in inner):
            return None
        if len(after := list(self.readers[self.steps[last].outputs[0]])) == 1 and after[0] < len(self.steps):
            closing = self.steps[after[0]]
            if closing.options.get("class", closing.name) in _CLOSING:
                members.add(after[0])
        return source, sorted(members | self._own_constants(members))

    def _between(self, source: str, last: int) -> set[int]:
        """Return the steps that lie on a path from the value to the last step."""
        reached, following = {source}, []
        for index in range(self.makers.get(source, -1) + 1, last + 1):
            if reached.intersection(self.steps[index].reads):
                reached.update(self.steps[index].outputs)
                following.append(index)
        needed, members = set(self.steps[last].outputs), set()
        for index in reversed(following):
            if needed.intersection(self.steps[index].outputs):
                needed.update(self.steps[index].reads)
                members.add(index)
        return members

    def _own_constants(self, members: set[int]) -> set[int]:
        read = {self.makers[name] for index in members for name in self.steps[index].reads if name in self.makers}
        stored = (index for index in read if self.steps[index].kind == "tensor")
        return {index for index in stored if self.readers[self.steps[index].outputs[0]] <= members}
