"""Printed commands survive a shell, and messages name an option as their reader types it."""

import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import compress
from compress.config.spelling import assignment
from tests.cli.test_runs import recipe_file
from tests.helpers import tiny_recipe

AWKWARD = "my runs #1/it's: here"


def test_the_advice_to_resume_survives_a_space_a_hash_and_a_quote(cli):
    Path(AWKWARD).mkdir(parents=True)
    Path(AWKWARD, "recipe.yaml").touch()
    status, _, errors = cli("--recipe", recipe_file(tiny_recipe()), "--out", AWKWARD)
    assert status == 2
    assert shlex.split(errors.partition("Continue it with ")[2].partition(", or choose")[0]) == ["--resume", AWKWARD]


def test_a_path_in_a_printed_override_is_read_back_whole(cli):
    (schedule := Path(AWKWARD, "schedule.yaml")).parent.mkdir(parents=True)
    schedule.write_text("policies: [{prune: {sparsity: 0.37}}]")
    status, output, errors = cli("--recipe", "agp", "--set", assignment("schedule", schedule), "--dry-run")
    assert status == 0 and "37%" in output, errors


def test_errors_in_python_name_arguments_and_not_flags():
    Path("taken").mkdir()
    Path("taken/report.html").touch()
    attempts = [
        lambda: compress.run(tiny_recipe(), out="taken"),
        lambda: compress.optimize(nn.Linear(4, 2), [torch.randn(9, 4)], out="taken"),
        lambda: compress.optimize("lenet5", "fashion-mnist-sample"),
    ]
    for attempt, named in zip(attempts, ["`out`", "`out`", "model.weights"], strict=True):
        with pytest.raises(compress.InputError) as raised:
            attempt()
        assert named in str(raised.value) and "--" not in str(raised.value)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["--recipe", "agp", "--out", "mine"], "report.html"),
        (["--recipe", "agp", "--out", "mine"], "teacher.ckpt"),
        (["--recipe", "agp", "--sweep", "seed=1,2", "--out", "mine"], "sweep.csv"),
    ],
)
def test_no_verb_replaces_a_file_of_the_users(command, name, cli):
    (path := Path("mine", name)).parent.mkdir()
    path.write_text("mine")
    status, _, errors = cli(*command)
    assert status == 2 and "did not write it" in errors and path.read_text() == "mine"
