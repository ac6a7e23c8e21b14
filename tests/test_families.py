"""Models of many families go through every step, and keep their call."""

import pytest

from benchmarks.families import FAMILIES, check_family

pytest.importorskip("transformers")


# SSDlite takes over a minute, so only `benchmarks.architectures families` has it.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "SSDlite"])
def test_a_family_thins_quantizes_loads_and_exports(name, tmp_path):
    figures = check_family(FAMILIES[name], tmp_path)
    assert figures["removed"] > 0.2 and figures["thinned"] < 1e-4 and figures["loaded"] == 0
    assert figures["integer operators"] > 0 and figures["file"] < 0.1
