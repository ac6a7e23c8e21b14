"""Every name that the release's manual and examples offer is still there, and takes the same arguments."""

import json
import pkgutil

import pytest

import compress
from compress.config.recipe import Recipe
from tests.helpers import ROOT
from tests.release.interface import flags_in, keys_of, parameters_of

OFFERED = json.loads((ROOT / "tests/fixtures/release-1/names.json").read_text())


@pytest.mark.parametrize("name", OFFERED["functions"])
def test_a_function_takes_the_calls_that_it_took(name):
    before, now = OFFERED["functions"][name], parameters_of(pkgutil.resolve_name(name))
    positional = [[name for name, kind, _ in side if kind == "POSITIONAL_OR_KEYWORD"] for side in (before, now)]
    assert positional[1][: len(positional[0])] == positional[0]
    assert {(name, kind) for name, kind, _ in before} <= {(name, kind) for name, kind, _ in now}
    assert [parameter for parameter in now if parameter[2] and parameter not in before] == []


@pytest.mark.parametrize("name", OFFERED["attributes"])
def test_an_attribute_is_there(name):
    owner, _, attribute = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), attribute)


@pytest.mark.parametrize("verb", OFFERED["flags"])
def test_a_verb_has_its_flags(verb, cli):
    assert set(OFFERED["flags"][verb]) <= set(flags_in(cli(*verb.split(), "--help")[1]))


def test_recipes_have_their_keys_and_choices():
    schema = Recipe.json_schema()
    assert set(OFFERED["keys"]) <= set(keys_of(schema, schema["$defs"]))


def test_the_built_in_models_have_their_parameters():
    counts = {name: sum(p.numel() for p in compress.models.build(name).parameters()) for name in OFFERED["models"]}
    assert counts == OFFERED["models"]
