"""Giving a file the inputs that Hugging Face's loaders expect."""

from pathlib import Path

import onnx
import onnx_ir as ir

from compress.exporting.cache_ports import CACHE_KEY


def with_expected_inputs(path: Path, main_input: str | None) -> tuple[bytes, dict[str, str]]:
    """Return the file without the inputs that its model ignores, and the new name of each input that stays.

    An input named `input`, as a run names a single plain tensor, is renamed to `main_input`.
    """
    model = ir.from_proto(onnx.load(path, load_external_data=False))
    inputs, names = model.graph.inputs, {}
    for value in list(inputs):
        if len(inputs) > 1 and _release(value, [other for other in inputs if other is not value]):
            inputs.remove(value)
            continue
        names[str(value.name)] = value.name = main_input if main_input and value.name == "input" else str(value.name)
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]
    return proto.SerializeToString(), names


def _release(value: ir.Value, others: list[ir.Value]) -> bool:
    """Return whether the input can be removed. If only its shape is read, rewire that to an input of equal shape."""
    if value.is_graph_output() or any(reader.op_type != "Shape" for reader in value.consumers()):
        return False
    if twin := next((other for other in others if other.shape == value.shape), None):
        value.replace_all_uses_with(twin)
    return not value.uses()


def has_cache(path: Path) -> bool:
    return any(entry.key == CACHE_KEY for entry in onnx.load(path, load_external_data=False).metadata_props)
