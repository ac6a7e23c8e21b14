"""Turning the nodes of a normalized graph into the steps of a program, and its constants into a state dict."""

import re
from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from torch import nn

from compress.exporting.passes import constant_of
from compress.importing.layers import Layer, layer_for
from compress.importing.operators import TRANSLATIONS, Translation
from compress.importing.program import BLOCKS, Operand, Step, values
from compress.importing.reading import TORCH_TYPES
from compress.importing.runtime_nodes import package, values_read_by
from compress.importing.sizes import INDEXING, SIZE_OPERATORS

_LARGEST_COPIED = 4096
"""Each reader gets its own copy of a constant up to this size, so that their channels can be pruned separately."""
_MOST_SIZES = 64
"""An array of integers with more elements than this is treated as data, not as a shape."""
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)


class NodeSorter:
    """Decides for each node how it runs: as arithmetic on sizes, as a layer, as an operator or in ONNX Runtime."""

    def __init__(self, graph: ir.Graph) -> None:
        self.sizes: dict[ir.Value, str] = {}
        """The values that are Python numbers, each with the type that it has in the file."""
        self.kinds = {node: self._kind_of(node) for node in graph}

    def _kind_of(self, node: ir.Node) -> str:
        types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None and value.dtype}
        are_tensors = all(isinstance(each.type, ir.TensorType | None) for each in (*node.inputs, *node.outputs) if each)
        if node.domain or not are_tensors or any(each.numpy().name not in TORCH_TYPES for each in types):
            return "runtime"
        if dtype := self._type_of_sizes(node):
            self.sizes[node.outputs[0]] = dtype
            return "sizes"
        if layer_for(node):
            return "layer"
        operator = TRANSLATIONS.get(node.op_type)
        if not operator or not operator.translates(node):
            return "runtime"
        numbers = [node.inputs[position] for position in operator.numbers if position < len(node.inputs)]
        return "operator" if all(each is None or self._is_known_to_python(each) for each in numbers) else "runtime"

    def _is_known_to_python(self, value: ir.Value) -> bool:
        return value in self.sizes or constant_of(value) is not None

    def _type_of_sizes(self, node: ir.Node) -> str | None:
        """Return the type of the node's result if it can be computed in Python integers."""
        if node.op_type in ("Shape", "Size"):
            source = node.inputs[0]
            return None if source is None or source in self.sizes else "int64"
        given = [value for value in node.inputs if value is not None]
        constants = [constant_of(value) for value in given if value not in self.sizes]
        if node.op_type not in SIZE_OPERATORS or len(constants) == len(given):
            return None
        if any(each is None or each.dtype.kind not in "ib" or each.size > _MOST_SIZES for each in constants):
            return None
        if node.op_type in INDEXING and any(value in self.sizes for value in given[1:]):
            return None
        if node.op_type == "Equal":  # Any other comparison would be a branch on a size, which a graph can't keep.
            return "bool" if constants and (constants[0] < 0).all() else None
        if node.op_type == "Cast":
            wanted = ir.DataType(node.attributes["to"].value)
            return wanted.numpy().name if wanted in _INTEGERS and self.sizes[given[0]] != "bool" else None
        last = given[-1] if node.op_type == "Where" else given[0]
        return self.sizes.get(last) or str(constant_of(last).dtype.name)

    def post_processing(self) -> list[ir.Node]:
        """Return the nodes that follow an untranslated one and lead to no layer, such as those around a detector's NMS.

        They have nothing to compress and their sizes depend on the data, so they run in ONNX Runtime too.
        """
        before_layers, found, made = set[ir.Value](), list[ir.Node](), set[ir.Value]()
        for node in reversed(self.kinds):
            if _has_weights(node) or before_layers.intersection(node.outputs):
                before_layers.update([*values_read_by(node), *node.outputs])
        for node, kind in self.kinds.items():
            follows = kind == "runtime" or made.intersection(values_read_by(node))
            if follows and not before_layers.intersection(node.outputs):
                found.append(node)
                made.update(node.outputs)
        return found


class Translator:
    """Translates a normalized graph into the `steps` of a program and the `tensors` of its state dict."""

    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opsets = model.graph, dict(model.opset_imports)
        self.steps: list[Step] = []
        self.tensors: dict[str, NDArray[Any]] = {}
        """The state dict, as if there were no blocks."""
        self._sorter, self._names = NodeSorter(model.graph), Counter[str]()
        self._shared_constants: dict[ir.Value, Operand] = {}
        self._owners: dict[tuple[Any, ...], str] = {}
        """The first layer that has each weight. Later ones are tied to it."""

    def translate(self) -> list[str]:
        """Fill in the steps and the tensors, and return the names of the outputs."""
        kinds, last = self._sorter.kinds, self._sorter.post_processing()
        kinds |= dict.fromkeys(last, "runtime")
        for node in last:
            self._sorter.sizes.pop(node.outputs[0], None)
        order = sorted(kinds, key=set(last).__contains__)
        for kind, nodes in groupby(order, kinds.__getitem__):
            if kind == "runtime":
                self._add_runtime_nodes(list(nodes))
                continue
            for node in nodes:
                {"sizes": self._add_sizes, "layer": self._add_layer, "operator": self._add_operator}[kind](node)
        return [self._tensor(value).content for value in self.graph.outputs]

    def _add(self, kind: Any, name: str, inputs: list[Operand], node: ir.Node, options: dict[str, Any]) -> None:
        self.steps.append(Step(kind, name, inputs, [str(value.name) for value in node.outputs], options))

    def _add_sizes(self, node: ir.Node) -> None:
        if node.op_type in ("Shape", "Size"):
            inputs = [self._tensor(node.inputs[0])]
        else:
            inputs = [
                Operand("value", each.name) if each and each in self._sorter.sizes else _constant(each)
                for each in node.inputs
            ]
        self._add("sizes", node.op_type, inputs, node, _attributes(node))

    def _add_operator(self, node: ir.Node) -> None:
        operator, options = TRANSLATIONS[node.op_type], _attributes(node)
        inputs = [self._operand(node, operator, position) for position in range(len(node.inputs))]
        if node.op_type == "Split":
            options["num_outputs"] = len(node.outputs)
        if node.op_type == "Range" and node.outputs[0].dtype:
            options["dtype"] = node.outputs[0].dtype.numpy().name
        self._add("operator", node.op_type, [*self._first_input()[: operator.needs_device], *inputs], node, options)

    def _first_input(self) -> list[Operand]:
        return values(str(self.graph.inputs[0].name))

    def _operand(self, node: ir.Node, operator: Translation, position: int) -> Operand:
        value = node.inputs[position]
        if value is None or position in operator.numbers:
            return Operand("numbers", value.name) if value in self._sorter.sizes else _constant(value)
        other = node.inputs[1 - position] if operator.takes_scalars else None
        if other is None or other in self._sorter.sizes or constant_of(other) is not None:
            return self._tensor(value)
        if value in self._sorter.sizes and value.shape == () and position == 1:
            return Operand("numbers", value.name)
        constant = constant_of(value)
        largest_rank = 0 if node.op_type == "Gather" else len(other.shape or ())
        is_scalar = constant is not None and constant.size == 1 and constant.ndim <= largest_rank
        # torch's indexing, power and integer division need a tensor as their first operand.
        needs_tensor = position == 0 and node.op_type in ("Gather", "Pow", "Div")
        return Operand("constant", constant.item()) if is_scalar and not needs_tensor else self._tensor(value)

    def _tensor(self, value: Any) -> Operand:
        """Return a value as a tensor operand. For a constant or for sizes, add a step that creates the tensor."""
        if value in self._sorter.sizes:
            name, sizes = self._new_name(f"{value.name}_tensor"), Operand("numbers", value.name)
            options: dict[str, Any] = {"dtype": self._sorter.sizes[value]}
            self.steps.append(Step("operator", "TensorOfSizes", [*self._first_input(), sizes], [f"@{name}"], options))
            return Operand("value", f"@{name}")
        if (constant := constant_of(value)) is None:
            return Operand("value", value.name)
        if value not in self._shared_constants or constant.size <= _LARGEST_COPIED:
            name = self._new_name(value.name)
            self.tensors[name], self._shared_constants[value] = constant, Operand("value", f"@{name}")
            options = {"shape": list(constant.shape), "dtype": constant.dtype.name}
            self.steps.append(Step("tensor", name, [], [f"@{name}"], options))
        return self._shared_constants[value]

    def _add_layer(self, node: ir.Node) -> None:
        layer = layer_for(node)
        assert layer
        name, source = self._new_name(_name_of(node, layer)), self._tensor(node.inputs[layer.source])
        if layer.padding:
            self.steps.append(Step("operator", "PadForWindow", [source], [f"@{name}"], layer.padding))
            source = Operand("value", f"@{name}")
        options: dict[str, Any] = {"class": layer.kind, "arguments": layer.arguments}
        self.tensors |= {f"{name}.{role}": each for role, each in layer.tensors.items() if each is not None}
        if layer.tensors["weight"] is not None and layer.tensors["weight"].size > _LARGEST_COPIED:
            weight = node.inputs[1 - layer.source], layer.kind, node.attributes.get_int("output_axis")
            if (owner := self._owners.setdefault(weight, name)) != name:
                options["tied_to"] = owner
        self.steps.append(Step("layer", name, [source], [str(node.outputs[0].name)], options))

    def _add_runtime_nodes(self, nodes: list[ir.Node]) -> None:
        inputs, outputs, arguments, weights = package(nodes, self.opsets)
        name = self._new_name(f"{nodes[0].op_type}_in_runtime")
        self.tensors |= {f"{name}.{role}": weight for role, weight in weights.items()}
        operands = list(map(self._tensor, inputs))
        self.steps.append(Step("runtime", name, operands, [str(value.name) for value in outputs], arguments))

    def _new_name(self, wish: str) -> str:
        """Return an unused attribute name. A name in the file may hold any character, and never becomes code."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")[-60:]
        if not name[:1].isalpha() or hasattr(nn.Module(), name) or name == BLOCKS:
            name = f"node_{name}"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}__{self._names[name]}"


def _has_weights(node: ir.Node) -> bool:
    """Return whether the node is a layer, or a product with a stored matrix that has not been made a layer yet."""
    matrix = constant_of(node.inputs[1]) if node.op_type in ("MatMul", "Gemm") else None
    return bool(layer_for(node)) or (matrix is not None and matrix.ndim == 2)


def _name_of(node: ir.Node, layer: Layer) -> str:
    """Name a layer after its weight, unless the exporter has only numbered that."""
    weight = node.inputs[1 - layer.source]
    stem, count = re.subn(r"[._/](weights?|kernel|w_\d+)$", "", str(weight and weight.name))
    if count:
        return stem
    return re.sub(rf"^node_|/({node.op_type}|MatMul|Gemm)$", "", node.name or "") or node.op_type


def _constant(value: ir.Value | None) -> Operand:
    return Operand("constant", None if value is None else constant_of(value).tolist())


def _attributes(node: ir.Node) -> dict[str, Any]:
    def plain(option: ir.Attr) -> Any:
        if option.type == ir.AttributeType.TENSOR:
            filling = np.asarray(option.value.numpy())
            return [filling.dtype.name, filling.item()]
        return list(option.value) if isinstance(option.value, tuple) else option.value

    return {name: plain(option) for name, option in node.attributes.items()}
