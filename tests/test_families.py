"""Models of many families go through every step, and keep their call."""

import pytest

from benchmarks.families import FAMILIES, FILE_ERROR, check_family

pytest.importorskip("transformers")


# The others are slow or much like one of these. `python -m benchmarks.architectures families` checks them all.
@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Llama", "ViT", "SegFormer", "YOLO-like", "siamese"])
@pytest.mark.long
def test_a_family_thins_quantizes_loads_and_exports(name, tmp_path):
    assert check_family(FAMILIES[name], tmp_path)["file"] < FILE_ERROR
