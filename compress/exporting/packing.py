"""Sparse and 4-bit weights in a standard ONNX file.

A packed tensor is stored as its non-zero values and their positions, and rebuilt by a few ordinary operators.
Runtimes fold those when they load the file, so the model runs exactly as the plain one does.
"""

import itertools
import string
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]
FOUR_BIT_OPSET = 21
_SMALLEST_BYTES = 128
_BYTES_PER_ITEM = 22  # what a node or an initializer costs once its names are short


class _Unpacker:
    """The initializers and nodes that rebuild one tensor."""

    def __init__(self, name: str, four_bits: bool) -> None:
        self.name, self.four_bits = name, four_bits
        self.tensors: list[TensorProto] = []
        self.nodes: list[onnx.NodeProto] = []

    def size(self) -> int:
        return sum(len(tensor.raw_data) for tensor in self.tensors) + _BYTES_PER_ITEM * (
            len(self.tensors) + len(self.nodes)
        )

    def constant(self, values: Array) -> str:
        self.tensors.append(numpy_helper.from_array(values, f"{self.name}/t{len(self.tensors)}"))
        return self.tensors[-1].name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"{self.name}/n{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def values(self, values: Array) -> str:
        if self.four_bits and values.dtype == np.int8 and values.min() >= -8 and values.max() <= 7:
            stored = self.constant(values.astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4)))
            return self.node("Cast", stored, to=TensorProto.INT8)
        return self.constant(values)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> str:
        zero = numpy_helper.from_array(np.zeros(1, dtype))
        return self.node("ConstantOfShape", self.sizes(*shape), value=zero)

    def sizes(self, *sizes: int) -> str:
        return self.constant(np.array(sizes, np.int64))


def _dense(unpacker: _Unpacker, tensor: Array) -> None:
    unpacker.values(tensor)


def _blank(unpacker: _Unpacker, tensor: Array) -> None:
    unpacker.zeros(tensor.shape, tensor.dtype)


def _gaps(stored_as: int, longest: int) -> Callable[[_Unpacker, Array], None]:
    def encode(unpacker: _Unpacker, tensor: Array) -> None:
        """Each value's distance from the one before. A gap too long to store is bridged by explicit zeros."""
        gaps = np.diff(np.flatnonzero(tensor), prepend=0)
        fillers = np.maximum(gaps - 1, 0) // longest
        steps = np.full(len(gaps) + fillers.sum(), longest)
        steps[np.cumsum(fillers + 1) - 1] = gaps - fillers * longest
        stored = unpacker.constant(steps.astype(np.uint16).astype(helper.tensor_dtype_to_np_dtype(stored_as)))
        widened = unpacker.node("Cast", stored, to=TensorProto.INT32)
        positions = unpacker.node("CumSum", widened, unpacker.constant(np.array(0, np.int32)))
        blank, values = unpacker.zeros((tensor.size,), tensor.dtype), unpacker.values(tensor.ravel()[np.cumsum(steps)])
        unpacker.node(
            "Reshape", unpacker.node("ScatterElements", blank, positions, values), unpacker.sizes(*tensor.shape)
        )

    return encode


def _bit_mask(unpacker: _Unpacker, tensor: Array) -> None:
    """One bit for each weight, which is smaller than gaps at low sparsity.

    A running count of the bits indexes the values. NonZero would be shorter, but ONNX Runtime doesn't fold it.
    """
    flat = tensor.ravel()
    octets = unpacker.constant(np.packbits(flat != 0, bitorder="little")[:, None])
    bits = unpacker.node("BitwiseAnd", octets, unpacker.constant(2 ** np.arange(8, dtype=np.uint8)))
    flags = unpacker.node("Cast", unpacker.node("Cast", bits, to=TensorProto.BOOL), to=TensorProto.INT32)
    flags = unpacker.node("Reshape", flags, unpacker.sizes(-1))
    if flat.size % 8:
        flags = unpacker.node("Slice", flags, unpacker.sizes(0), unpacker.sizes(flat.size))
    counts = unpacker.node("CumSum", flags, unpacker.constant(np.array(0, np.int32)))
    values = unpacker.values(np.insert(flat[flat != 0], 0, 0))
    unpacker.node(
        "Reshape", unpacker.node("Gather", values, unpacker.node("Mul", counts, flags)), unpacker.sizes(*tensor.shape)
    )


def _smallest(name: str, tensor: Array, four_bits: bool, sparse: bool) -> _Unpacker:
    encodings: list[Callable[[_Unpacker, Array], None]] = [_dense]
    if sparse and not tensor.any():
        encodings = [_blank]
    elif sparse and np.count_nonzero(tensor) < 0.97 * tensor.size:
        encodings += [_bit_mask, _gaps(TensorProto.UINT8, 255), _gaps(TensorProto.UINT16, 65535)]
        encodings += [_gaps(TensorProto.UINT4, 15)] * four_bits
    candidates = [_Unpacker(name, four_bits) for _ in encodings]
    for encode, candidate in zip(encodings, candidates, strict=True):
        encode(candidate, tensor)
    return min(candidates, key=_Unpacker.size)


def pack(model: onnx.ModelProto, sparse: bool = True) -> None:
    """Values that fit 4 bits are stored so if the model's opset has that type."""
    graph = model.graph
    four_bits = any(entry.domain == "" and entry.version >= FOUR_BIT_OPSET for entry in model.opset_import)
    tensors, nodes = [], []
    for tensor in graph.initializer:
        values = numpy_helper.to_array(tensor)
        worthwhile = values.dtype in (np.float32, np.int8) and values.nbytes >= _SMALLEST_BYTES
        if worthwhile and (unpacker := _smallest(tensor.name, values, four_bits, sparse)).nodes:
            unpacker.nodes[-1].output[0] = tensor.name
            tensors += unpacker.tensors
            nodes += unpacker.nodes
        else:
            tensors.append(tensor)
    if nodes:
        graph.CopyFrom(helper.make_graph([*nodes, *graph.node], graph.name, graph.input, graph.output, tensors))


def _short_names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_letters, repeat=length))


def shorten_names(graph: onnx.GraphProto) -> None:
    """In a tiny model the names outweigh the weights."""
    if any(option.HasField("g") for node in graph.node for option in node.attribute):
        return  # subgraphs refer to the names around them
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}
    fresh = _short_names()

    def renamed(name: str) -> str:
        return names[name] if name in names else names.setdefault(name, next(fresh))

    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    for node in graph.node:
        node.ClearField("name")
        node.input[:], node.output[:] = [renamed(name) for name in node.input], [renamed(name) for name in node.output]
