"""The torch module that runs a translated file. Its `forward` walks the steps, and the tracer captures that."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx, nn

from compress.core.signature import Port, Signature
from compress.errors import InputError
from compress.importing.layers import LAYER_CLASSES
from compress.importing.operators import TRANSLATIONS
from compress.importing.program import BLOCKS, Operand, Step
from compress.importing.runtime_nodes import RuntimeNodes
from compress.importing.sizes import SIZE_OPERATORS, as_sizes


class Subgraph(nn.Module):
    """Runs a list of steps: the whole graph, or a residual block. Its weights are uninitialized until loaded."""

    def __init__(self, steps: list[Step], inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        # The names of layers come from the file, so the module's own attributes begin with an underscore.
        self._steps, self._inputs, self._outputs = steps, inputs, outputs
        last_reader = {name: index for index, step in enumerate(steps) for name in step.reads}
        self._done_after = [
            {name for name in step.reads if last_reader[name] == index and name not in outputs}
            for index, step in enumerate(steps)
        ]
        for step in steps:
            self._add(step)

    def _add(self, step: Step) -> None:
        options = step.options
        if step.kind == "tensor":
            self.register_buffer(step.name, torch.empty(options["shape"], dtype=getattr(torch, options["dtype"])))
        elif step.kind == "layer":
            layer = LAYER_CLASSES[options["class"]](**options["arguments"], device="meta")
            self.add_module(step.name, layer.to_empty(device="cpu"))
        elif step.kind == "runtime":
            self.add_module(step.name, RuntimeNodes(**options))
        elif step.kind == "block":
            if not hasattr(self, BLOCKS):
                self.add_module(BLOCKS, nn.ModuleList())
            getattr(self, BLOCKS).append(Subgraph(step.steps, step.reads, step.outputs))

    def forward(self, *inputs: Any) -> Any:
        known = dict(zip(self._inputs, inputs, strict=True))
        for step, done in zip(self._steps, self._done_after, strict=True):
            known |= self.run_step(step, known)
            for name in done:
                del known[name]
        return known[self._outputs[0]] if len(self._outputs) == 1 else tuple(known[name] for name in self._outputs)

    def run_step(self, step: Step, known: dict[str, Any]) -> dict[str, Any]:
        """Return a step's results by their names."""
        inputs = [_operand(each, known, step.kind == "sizes") for each in step.inputs]
        if step.kind == "tensor":
            result = getattr(self, step.name)
        elif step.kind == "operator":
            result = TRANSLATIONS[step.name].function(*inputs, **step.options)
        elif step.kind == "sizes":
            result = SIZE_OPERATORS[step.name](*inputs, **step.options)
        else:
            module = getattr(self, BLOCKS)[int(step.name)] if step.kind == "block" else getattr(self, step.name)
            result = module(*inputs)
        gives_several = step.kind == "runtime" or (step.kind == "operator" and TRANSLATIONS[step.name].outputs != 1)
        return {name: result[index] if gives_several else result for index, name in enumerate(step.outputs)}


def _operand(operand: Operand, known: dict[str, Any], wants_sizes: bool) -> Any:
    if operand.form == "constant":
        return as_sizes(operand.content) if wants_sizes and operand.content is not None else operand.content
    return known[operand.content].tolist() if operand.form == "numbers" else known[operand.content]


class Origin(NamedTuple):
    path: Path
    modified: int
    """The file's modification time when it was read, in nanoseconds."""
    weights: int
    """A checksum of the weights as they were imported."""


class ImportedModel(nn.Module):
    """An ONNX file as a torch module.

    It takes the file's inputs by position or by name, and returns one tensor, or a dict by the outputs' names. It takes
    a batch of any size, also where the file fixes one, and it computes in float32.
    """

    def __init__(
        self, signature: Signature, steps: list[Step], inputs: list[str], outputs: list[str], takes_batches: bool
    ) -> None:
        """Build the module. Unless `takes_batches` is set, inputs are run in chunks of the file's own batch size."""
        super().__init__()
        self.signature, self.takes_batches = signature, takes_batches
        self.input_names = [port.name for port in signature.inputs]
        self.origin: Origin | None = None
        self.net = Subgraph(steps, inputs, outputs)
        self.program = json.dumps(
            {"signature": asdict(signature), "steps": list(map(asdict, steps))}
            | {"inputs": inputs, "outputs": outputs, "takes_batches": takes_batches}
        )
        """Everything but the weights, as the JSON that a checkpoint stores."""
        paths = dict(paths_of(steps))
        for step in _every_step(steps):
            if owner := step.options.get("tied_to"):
                self.get_submodule(paths[step.name]).weight = self.get_submodule(paths[owner]).weight

    @classmethod
    def from_program(cls, program: str) -> Self:
        data = json.loads(program)
        signature, steps = Signature.from_data(data["signature"]), list(map(Step.from_data, data["steps"]))
        return cls(signature, steps, data["inputs"], data["outputs"], data["takes_batches"])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.signature
        if len(args) > len(self.input_names) or not kwargs.keys().isdisjoint(self.input_names[: len(args)]):
            raise InputError(f"the file takes the inputs {', '.join(self.input_names)}, each of them once.")
        given = signature.ordered(dict(zip(self.input_names, args, strict=False)) | kwargs)
        tensors = [_as_computed(each, port) for each, port in zip(given, signature.inputs, strict=True)]
        if self.takes_batches and not signature.is_stacked(tensors):
            outputs = self._call(*tensors)
        elif isinstance(tensors[0], fx.Proxy):
            raise fx.proxy.TraceError("it runs the file's graph once for each example")
        else:
            outputs = signature.run_in_calls(self._call, tensors)
        if len(outputs) == 1:
            return outputs[0]
        return {port.name: output for port, output in zip(signature.outputs, outputs, strict=True)}

    def _call(self, *tensors: Tensor) -> Sequence[Tensor]:
        result = self.net(*tensors)
        return [result] if len(self.signature.outputs) == 1 else [result[n] for n in range(len(self.signature.outputs))]


def signature_in(program: str) -> Signature:
    return Signature.from_data(json.loads(program)["signature"])


def _as_computed(given: Any, port: Port) -> Any:
    tensor = given if isinstance(given, Tensor | fx.Proxy) else torch.as_tensor(given)
    if port.type == "float32" and tensor.dtype == torch.float32:
        return tensor
    return tensor.to(torch.float32 if port.dtype.is_floating_point else port.dtype)


def _every_step(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield from (step, *step.steps)


def paths_of(steps: list[Step], parent: str = "net") -> Iterator[tuple[str, str]]:
    """Yield the name of each tensor and module of a program, with its path in the model."""
    for step in steps:
        if step.kind == "block":
            yield from paths_of(step.steps, f"{parent}.{BLOCKS}.{step.name}")
        elif step.kind in ("tensor", "layer", "runtime"):
            yield step.name, f"{parent}.{step.name}"
