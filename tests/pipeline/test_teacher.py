import pytest
import torch

import compress
from compress.pipeline.recipes import load_recipe
from compress.pipeline.running import Run
from tests.helpers import same_state, tiny_recipe


def run_with(folder, **teacher):
    recipe = tiny_recipe({"distill": {}}) | {"teacher": {"model": {"args": {"widths": [4, 4, 8]}}} | teacher}
    folder.mkdir()
    return Run(load_recipe(recipe).recipe, folder)


def test_the_teachers_augmentation_reaches_the_teacher_alone(tmp_path):
    plain = run_with(tmp_path / "plain", train={"epochs": 1})
    augmented = run_with(tmp_path / "augmented", train={"epochs": 1}, crop=2)
    assert same_state(plain.teacher.model.state_dict(), augmented.teacher.model.state_dict())
    for run in (plain, augmented):
        run.train_teacher()
    assert not same_state(plain.teacher.model.state_dict(), augmented.teacher.model.state_dict())
    first, second = (
        next(run.experiment.task.steps(0, 1, 1, range(1)))[0][0].ready(torch.device("cpu"))
        for run in (plain, augmented)
    )
    assert first.inputs.equal(second.inputs) and second.ids is not None


def test_a_teacher_that_does_not_train_takes_no_augmentation(tmp_path):
    with pytest.raises(compress.InputError, match=r"teacher\.flip: has no meaning without a train block"):
        run_with(tmp_path / "run", flip=True)
