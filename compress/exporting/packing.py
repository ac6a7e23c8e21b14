"""Sparse and 4-bit weights in a standard ONNX file.

A packed tensor is stored as its non-zero values and their positions, and rebuilt by a few ordinary operators.
Runtimes fold those when they load the file, so the model runs exactly as the plain one does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir import DataType

from compress.exporting.passes import constant_of

Array = NDArray[Any]
FOUR_BIT_OPSET = 21
_SMALLEST_BYTES = 128
# From this many weights on, `_sorted_bit_mask` is used. Its blocks then add about 1% to the file.
_SORTED_FROM = 1 << 22
_MOST_MASK_OVERHEAD = 1 << 16  # bytes, for the nodes and indices of 256 blocks
_BYTES_PER_ITEM = 22  # what a node or an initializer costs once its names are short


class _Unpacker:
    """The initializers and nodes that rebuild one tensor."""

    def __init__(self, name: str, four_bits: bool) -> None:
        self.name, self.four_bits = name, four_bits
        self.tensors: list[ir.Value] = []
        self.nodes: list[ir.Node] = []
        self.size = 0

    def constant(self, values: Array) -> ir.Value:
        tensor = ir.tensor(values)
        self.tensors.append(ir.Value(name=f"{self.name}/t{len(self.tensors)}", const_value=tensor))
        self.size += tensor.nbytes + _BYTES_PER_ITEM
        return self.tensors[-1]

    def node(self, operator: str, *inputs: ir.Value, outputs: int = 1, **attributes: Any) -> ir.Value:
        """Add a node, and return its last output."""
        made = [ir.Value(name=f"{self.name}/n{len(self.nodes)}{'+' * index}") for index in range(outputs)]
        self.nodes.append(ir.node(operator, inputs, attributes, outputs=made))
        self.size += _BYTES_PER_ITEM
        return made[-1]

    def values(self, values: Array) -> ir.Value:
        if self.four_bits and values.dtype == np.int8 and values.min() >= -8 and values.max() <= 7:
            return self.node("Cast", self.constant(values.astype(DataType.INT4.numpy())), to=DataType.INT8)
        if values.dtype == np.float32 and np.array_equal(halves := values.astype(DataType.BFLOAT16.numpy()), values):
            return self.node("Cast", self.constant(halves), to=DataType.FLOAT)
        return self.constant(values)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> ir.Value:
        return self.node("ConstantOfShape", self.sizes(*shape), value=ir.tensor(np.zeros(1, dtype)))

    def sizes(self, *sizes: int) -> ir.Value:
        return self.constant(np.array(sizes, np.int64))


def _dense(unpacker: _Unpacker, tensor: Array) -> None:
    unpacker.values(tensor)


def _byte_steps(tensor: Array) -> tuple[Array, Array]:
    scale = np.maximum(np.abs(tensor).max(-1, keepdims=True) / np.float32(127), np.float32(2**-100))
    return np.rint(tensor / scale).astype(np.int8), scale


def _bytes_by_row(unpacker: _Unpacker, tensor: Array) -> None:
    """Encode floats as int8 with a scale per row. They must lie on that grid, as a quantized recurrent layer's do."""
    steps, scale = _byte_steps(tensor)
    unpacker.node("Mul", unpacker.node("Cast", unpacker.constant(steps), to=DataType.FLOAT), unpacker.values(scale))


def _blank(unpacker: _Unpacker, tensor: Array) -> None:
    unpacker.zeros(tensor.shape, tensor.dtype)


def _gaps(stored_as: DataType, longest: int) -> Callable[[_Unpacker, Array], None]:
    def encode(unpacker: _Unpacker, tensor: Array) -> None:
        """Encode the non-zero values and the gaps between them. Explicit zeros bridge a gap too long to store."""
        gaps = np.diff(np.flatnonzero(tensor), prepend=0)
        fillers = np.maximum(gaps - 1, 0) // longest
        steps = np.full(len(gaps) + fillers.sum(), longest)
        steps[np.cumsum(fillers + 1) - 1] = gaps - fillers * longest
        stored = unpacker.constant(steps.astype(np.uint16).astype(stored_as.numpy()))
        widened = unpacker.node("Cast", stored, to=DataType.INT32)
        positions = unpacker.node("CumSum", widened, unpacker.constant(np.array(0, np.int32)))
        blank, values = unpacker.zeros((tensor.size,), tensor.dtype), unpacker.values(tensor.ravel()[np.cumsum(steps)])
        unpacker.node(
            "Reshape", unpacker.node("ScatterElements", blank, positions, values), unpacker.sizes(*tensor.shape)
        )

    return encode


def _bit_mask(unpacker: _Unpacker, tensor: Array) -> None:
    """Encode the non-zero values and a mask of one bit per weight, which is smaller than gaps at low sparsity.

    A running count of the bits indexes the values. NonZero would be shorter, but ONNX Runtime doesn't fold it.
    """
    flat = tensor.ravel()
    octets = unpacker.constant(np.packbits(flat != 0, bitorder="little")[:, None])
    bits = unpacker.node("BitwiseAnd", octets, unpacker.constant(2 ** np.arange(8, dtype=np.uint8)))
    flags = unpacker.node("Cast", unpacker.node("Cast", bits, to=DataType.BOOL), to=DataType.INT32)
    flags = unpacker.node("Reshape", flags, unpacker.sizes(-1))
    if flat.size % 8:
        flags = unpacker.node("Slice", flags, unpacker.sizes(0), unpacker.sizes(flat.size))
    counts = unpacker.node("CumSum", flags, unpacker.constant(np.array(0, np.int32)))
    values = unpacker.values(np.insert(flat[flat != 0], 0, 0))
    unpacker.node(
        "Reshape", unpacker.node("Gather", values, unpacker.node("Mul", counts, flags)), unpacker.sizes(*tensor.shape)
    )


def _sorted_bit_mask(unpacker: _Unpacker, tensor: Array) -> None:
    """Encode like `_bit_mask`, but with the values sorted by their mask's byte, which takes less memory to load.

    It needs up to 256 blocks, but only one index for 8 weights. `_bit_mask` makes four int32 for each weight, and ONNX
    Runtime holds all intermediate results until it has finished constant folding.
    """
    rows, blocks = tensor.reshape(-1, 8), []
    octets, zero_in_front = np.packbits(rows != 0, axis=1), unpacker.sizes(0, 1, 0, 0)
    by_octet = np.split(rows[octets[:, 0].argsort(kind="stable")], np.bincount(octets[:, 0]).cumsum()[:-1])
    for block in filter(len, by_octet):
        if not (kept := block[0] != 0).any():
            blocks.append(unpacker.zeros(block.shape, block.dtype))
            continue
        padded = unpacker.node("Pad", unpacker.values(block[:, kept]), zero_in_front)
        blocks.append(unpacker.node("Gather", padded, unpacker.constant((kept.cumsum() * kept).astype("i4")), axis=1))
    keys = unpacker.node("Cast", unpacker.constant(octets), to=DataType.INT32)
    places = unpacker.node("TopK", keys, unpacker.sizes(len(rows)), axis=0, largest=0, outputs=2)  # a stable sort
    joined = unpacker.node("Concat", *blocks, axis=0)
    unpacker.node("Reshape", unpacker.node("ScatterND", joined, places, joined), unpacker.sizes(*tensor.shape))


def _sparse_encodings(tensor: Array, four_bits: bool) -> list[Callable[[_Unpacker, Array], None]]:
    """Return the encodings that could be the smallest. Trying the others on a large tensor would take seconds."""
    values, mask_bytes = int(np.count_nonzero(tensor)), tensor.size / 8
    saved = (tensor.size - values) * tensor.itemsize
    encodings: list[Callable[[_Unpacker, Array], None]] = []
    if mask_bytes < saved:
        encodings.append(_sorted_bit_mask if tensor.size >= _SORTED_FROM and not tensor.size % 8 else _bit_mask)
    gaps = [(DataType.UINT8, 8), (DataType.UINT16, 16), *([(DataType.UINT4, 4)] if four_bits else [])]
    for stored_as, bits in gaps:
        if values * bits / 8 < min(saved, mask_bytes + _MOST_MASK_OVERHEAD):
            encodings.append(_gaps(stored_as, 2**bits - 1))
    return encodings


def _smallest(name: str, tensor: Array, four_bits: bool, sparse: bool) -> _Unpacker:
    encodings: list[Callable[[_Unpacker, Array], None]] = [_dense]
    if sparse and not tensor.any():
        encodings = [_blank]
    elif sparse:
        encodings += _sparse_encodings(tensor, four_bits)
    if (
        tensor.dtype == np.float32
        and tensor.ndim > 1
        and np.isfinite(tensor).all()
        and all(np.array_equal(np.multiply(*_byte_steps(part)), part) for part in (tensor[:1], tensor))
    ):
        encodings.append(_bytes_by_row)
    candidates = [_Unpacker(name, four_bits) for _ in encodings]
    for encode, candidate in zip(encodings, candidates, strict=True):
        encode(candidate, tensor)
    return min(candidates, key=lambda candidate: candidate.size)


class PackWeights(ir.passes.InPlacePass):
    """Stores each initializer in its smallest encoding. Values that fit 4 bits use INT4 if the opset has that type."""

    def __init__(self, sparse: bool = True) -> None:
        super().__init__()
        self.sparse = sparse

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, four_bits = model.graph, model.opset_imports[""] >= FOUR_BIT_OPSET
        for name, stored in list(graph.initializers.items()):
            values = constant_of(stored)
            worthwhile = values.dtype in (np.float32, np.float16, np.int8) and values.nbytes >= _SMALLEST_BYTES
            if (
                worthwhile
                and not stored.is_graph_output()
                and (unpacker := _smallest(name, values, four_bits, self.sparse)).nodes
            ):
                graph.insert_before(graph[0], unpacker.nodes)
                stored.replace_all_uses_with(unpacker.nodes[-1].outputs[0])
                del graph.initializers[name]
                for tensor in unpacker.tensors:
                    graph.register_initializer(tensor)
        return ir.passes.PassResult(model, modified=True)
