"""ONNX's own test cases, for every operator that is translated."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

import compress
from compress.core.inputs import tensors_in
from compress.importing.layers import LAYER_OPERATORS
from compress.importing.operators import TRANSLATIONS
from compress.importing.reading import TORCH_TYPES
from compress.importing.runtime_nodes import RuntimeNodes

TRANSLATED = {*TRANSLATIONS, *LAYER_OPERATORS, "Shape", "Size"} - {"PadForWindow", "TensorOfSizes"}


def with_arrays(case):
    """Some cases hold their tensors as protocol buffers."""
    case.data_sets = [
        [[onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in side] for side in each]
        for each in case.data_sets
    ]
    return case


def is_taken(case):
    inputs, outputs = case.data_sets[0]
    arrays = [*inputs, *outputs]
    has_our_types = all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in TORCH_TYPES for x in arrays)
    nodes = case.model.graph.node
    return has_our_types and len(nodes) == 1 and nodes[0].op_type in TRANSLATED and not nodes[0].domain


def with_stored_inputs(case):
    """The cases feed weights and shapes as inputs, where real files store them."""
    model, node = onnx.ModelProto(), case.model.graph.node[0]
    model.CopyFrom(case.model)
    is_layer = node.op_type in LAYER_OPERATORS and node.op_type not in TRANSLATIONS
    positions = range(1, 9) if is_layer else TRANSLATIONS[node.op_type].numbers if node.op_type in TRANSLATIONS else ()
    stored = {name for position, name in enumerate(node.input) if position in positions}
    given = dict(zip((each.name for each in model.graph.input), case.data_sets[0][0], strict=True))
    kept = [each for each in model.graph.input if each.name not in stored]
    del model.graph.input[:]
    model.graph.input.extend(kept or [onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1])])
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(given[n]), n) for n in given if n in stored)
    if node.op_type == "LayerNormalization":  # Its further outputs serve only training.
        del model.graph.node[0].output[1:], model.graph.output[1:], case.data_sets[0][1][1:]
    if node.op_type in ("Shape", "Size"):  # Fixed sizes would be folded before the translation.
        for axis, size in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
            size.dim_param = f"axis_{axis}"
    return model, [torch.from_numpy(np.array(given[each.name])) for each in kept] or [torch.zeros(1)]


@pytest.mark.long
def test_translated_operators_pass_the_node_cases(monkeypatch):
    monkeypatch.setattr("compress.importing.importer._compare_with_file", lambda *_: None)
    monkeypatch.setattr("compress.importing.importer.free_batch", lambda *_: False)
    with warnings.catch_warnings(action="ignore"):
        cases = list(filter(is_taken, map(with_arrays, collect_testcases(None))))
    passed, wrong = Counter(), {}
    for case in cases:
        model, inputs = with_stored_inputs(case)
        onnx.save(model, "case.onnx")
        try:
            module = compress.load(Path("case.onnx"))
            if any(isinstance(each, RuntimeNodes) for each in module.modules()):
                continue
            with torch.no_grad():
                outputs = tensors_in(module.net(*(x.float() if x.is_floating_point() else x for x in inputs)))
            for found, wanted in zip(outputs, map(np.asarray, case.data_sets[0][1]), strict=True):
                assert found.shape == wanted.shape
                assert found.numpy().dtype == (np.float32 if wanted.dtype.kind == "f" else wanted.dtype)
                slack = 10 if wanted.dtype == np.float16 else 1
                np.testing.assert_allclose(found.numpy(), wanted, 1e-3 * slack, 1e-5 * slack**2)
            passed[case.model.graph.node[0].op_type] += 1
        except Exception as error:
            wrong[case.name] = repr(error)[:150]
    print(f"{passed.total()} of {len(cases)} cases are translated, for {len(passed)} operators.")
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    assert passed.keys() == TRANSLATED
