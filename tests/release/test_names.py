"""Every name that a release's manual and examples offer is still there, and takes the same arguments."""

import json
import pkgutil

import pytest
import torch

import compress
from compress.config.recipe import Recipe
from tests.helpers import ROOT, parameter_count
from tests.release.interface import flags_in, keys_of, parameters_of

OFFERED = {path.parent.name: json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/fixtures/*/names.json"))}


def offered(kind):
    """Each release with each of its names of this kind."""
    return [(release, name) for release, names in OFFERED.items() for name in names[kind]]


@pytest.mark.parametrize(("release", "name"), offered("functions"))
def test_a_function_takes_the_calls_that_it_took(release, name):
    before, now = OFFERED[release]["functions"][name], parameters_of(pkgutil.resolve_name(name))
    positional = [[name for name, kind, _ in side if kind == "POSITIONAL_OR_KEYWORD"] for side in (before, now)]
    assert positional[1][: len(positional[0])] == positional[0]
    assert {(name, kind) for name, kind, _ in before} <= {(name, kind) for name, kind, _ in now}
    assert [parameter for parameter in now if parameter[2] and parameter not in before] == []


@pytest.mark.parametrize("name", sorted({name for _, name in offered("attributes")}))
def test_an_attribute_is_there(name):
    owner, _, attribute = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), attribute)


@pytest.mark.parametrize(("release", "verb"), offered("flags"))
def test_a_verb_has_its_flags(release, verb, cli):
    assert set(OFFERED[release]["flags"][verb]) <= set(flags_in(cli(*verb.split(), "--help")[1]))


def test_recipes_have_their_keys_and_choices():
    schema = Recipe.json_schema()
    assert {key for _, key in offered("keys")} <= set(keys_of(schema, schema["$defs"]))


@pytest.mark.parametrize(("release", "name"), offered("models"))
def test_a_built_in_model_has_its_parameters(release, name):
    with torch.device("meta"):
        assert parameter_count(compress.models.build(name)) == OFFERED[release]["models"][name]
