"""Reading a user's ONNX file, and refusing one that can't be compressed."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from compress.config.text import file_kind
from compress.core.signature import Port, Signature
from compress.errors import InputError, first_line

TORCH_TYPES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
"""The element types that both torch and NumPy support."""
_QUANTIZED = re.compile(r"Quantize|Dequantize|QLinear|QGemm|QAttention|Integer|NBits|Bnb4")
_LARGEST_FILE = 2**31 - 2**24
"""The limit on the weights' size in bytes. One protobuf message holds 2 GB, and the graph needs some of that."""


@dataclass(frozen=True)
class OnnxFile:
    path: Path

    def graph(self) -> ir.Model:
        """Return a new copy of the model. External weights are read only when they are used."""
        if not self.path.is_file():
            raise InputError(f"{self.path} does not exist.")
        try:
            model = ir.from_proto(onnx.load(self.path, format="protobuf", load_external_data=False))
        except (DecodeError, ValueError, ir.serde.SerdeError) as error:
            raise self._damaged(first_line(error)) from None
        if not model.graph.outputs or not model.opset_imports:
            raise self._damaged("it has no graph")
        # The library refuses external data outside this folder.
        ir.external_data.set_base_dir(model.graph, self.path.absolute().parent)
        return model

    def _damaged(self, problem: str) -> InputError:
        kind = file_kind(self.path)
        return InputError(
            f"{self.path} is not a whole ONNX file ({problem}). It has {self.path.stat().st_size:,} bytes and seems to "
            f"be {kind}. Download or export it again. In a Git clone, `git lfs pull` fetches large files."
        )

    @cached_property
    def signature(self) -> Signature:
        model = self.graph()
        given = [value for value in model.graph.inputs if not value.is_initializer()]
        if not given:
            raise InputError(f"{self.path} has no inputs, so there is nothing to run it on.")
        if unknown := [value.name for value in given if value.shape is None]:
            raise InputError(f"{self.path} does not say how many axes '{unknown[0]}' has. Export it with its shapes.")
        header = {key: getattr(model, key) for key in ("doc_string", "domain", "model_version")}
        stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
        stored += [node.attributes.get_tensor("value") for node in model.graph if node.op_type == "Constant"]
        has_float16 = any(
            each and each.dtype == ir.DataType.FLOAT16 for each in (*given, *model.graph.outputs, *stored)
        )
        inputs, outputs = (list(map(self._port, values)) for values in (given, model.graph.outputs))
        return Signature(inputs, outputs, dict(model.metadata_props), header, has_float16)

    def _port(self, value: ir.Value) -> Port:
        is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED
        if not is_tensor or value.dtype is None or value.dtype.numpy().name not in TORCH_TYPES:
            raise InputError(
                f"'{value.name}' of {self.path} has the type {value.type}, but inputs and outputs must be tensors of "
                f"{', '.join(TORCH_TYPES)}. Export the network without the steps that make or read that type."
            )
        # Paddle writes -1 for an axis of any size.
        shape = [(size if size >= 0 else None) if isinstance(size, int) else size.value for size in value.shape or ()]
        return Port(str(value.name), value.dtype.numpy().name, shape)

    def compressible(self) -> ir.Model:
        """Return the model with all its weights in memory, or raise if it is not one that can be compressed."""
        model = self.graph()
        if quantized := [node.op_type for node in model.graph.all_nodes() if _QUANTIZED.search(node.op_type)]:
            raise InputError(
                f"{self.path} is quantized already: it has {quantized[0]} nodes. Give the float file that it was made "
                "from. `nncompress evaluate` can still measure this one."
            )
        return self._with_weights(model)

    def _with_weights(self, model: ir.Model) -> ir.Model:
        stored = [value for graph in model.graphs() for value in graph.initializers.values() if value.const_value]
        if (size := sum(value.const_value.nbytes for value in stored if value.const_value)) > _LARGEST_FILE:
            raise InputError(
                f"{self.path} has {size / 2**30:.1f} GB of weights, and the limit for an ONNX file as a model is 2 GB. "
                "Give the PyTorch model instead."
            )
        for value in stored:
            if isinstance(value.const_value, ir.ExternalTensor):
                tensor = self._through_cache_link(value.const_value)
                try:
                    value.const_value = ir.tensor(tensor.numpy().copy(), name=tensor.name)
                except (OSError, ValueError) as error:
                    raise InputError(
                        f"cannot read the weights of {self.path} from '{tensor.location}' ({first_line(error)}). "
                        "That file must lie in the model's own folder, whole and under that name."
                    ) from None
                tensor.release()
        return model

    def _through_cache_link(self, tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        """Resolve a symlink to external weights if its target is in the same folder as the model symlink's target.

        Hugging Face's cache stores models this way, and that folder then counts as the model's own.
        """
        location = Path(tensor.location)
        target = (self.path.parent / location).resolve()
        if self.path.is_symlink() and location.name == str(location) and target.parent == self.path.resolve().parent:
            place = target.name, tensor.offset, tensor.length, tensor.dtype
            return ir.ExternalTensor(*place, shape=tensor.shape, name=tensor.name or "", base_dir=target.parent)
        return tensor

    def content(self) -> bytes:
        """Return the file as one piece: its own bytes, with any external weights put inside."""
        model = self.graph()
        stored = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
        if not any(isinstance(tensor, ir.ExternalTensor) for tensor in stored):
            return self.path.read_bytes()
        return bytes(ir.to_proto(self._with_weights(model)).SerializeToString())
