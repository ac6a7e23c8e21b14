import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import compress
from compress.errors import InputError
from compress.pipeline.recipes import load_recipe
from compress.pipeline.running import Run
from tests.data.test_data import class_folders, picture
from tests.helpers import Killed, killed_at, same_state, tiny_recipe, train_only

RECIPE = tiny_recipe({"prune": {"sparsity": 0.5}}, train={"epochs": 2, "checkpoint_every": "1 steps"})


def interrupted(**data):
    class_folders()
    recipe = RECIPE | {"data": {"name": "folder", "path": "images", "size": 28, "batch_size": 8, **data}}
    with pytest.raises(Killed), killed_at(2):
        train_only(recipe, Path("run"))
    return recipe


def resume(**edits):
    return train_only(load_recipe("run/recipe.yaml", edits.items()).recipe.as_data(), Path("run"))


@pytest.mark.parametrize("data", [{}, {"memory_mb": 0, "workers": 0}], ids=["held", "streamed"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("images/cat").rename("images/tabby"), "classes have lost cat and gained tabby"),
        (lambda: picture("images/cat/new.png"), r"split had \d+ examples"),
        (lambda: picture("images/cat/0.png", size=(90, 90)), "content, names or labels differ"),
    ],
)
def test_changed_data_is_refused(change, message, data):
    interrupted(**data)
    change()
    with pytest.raises(InputError, match=message):
        resume()


def test_a_changed_table_is_refused():
    Path("t.csv").write_text("a,y\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(40)))
    recipe = RECIPE | {"model": {}, "data": {"name": "table", "path": "t.csv", "target": "y"}}
    train_only(recipe, Path("run"))
    Path("t.csv").write_text(Path("t.csv").read_text().replace("7.5", "7.6"))
    with pytest.raises(InputError, match="content"):
        resume()


def test_an_edited_recipe_is_refused_at_its_line(cli):
    interrupted()
    path = Path("run/recipe.yaml")
    path.write_text(path.read_text().replace("sparsity: 0.5", "sparsity: 0.7"))
    status, _, errors = cli("--resume", "run")
    assert status == 2 and "recipe.yaml:" in errors and "prune.sparsity: was 0.5 when this run began" in errors


def test_data_may_move_and_be_loaded_in_another_way():
    whole = train_only(interrupted(), Path("whole"))
    shutil.move("images", "moved")
    resumed = resume(**{"data.path": "moved", "data.memory_mb": 0, "data.workers": 0, "train.checkpoint_every": 1})
    assert same_state(resumed["state"], whole["state"])


def test_a_checkpoint_is_not_tested_on_its_training_images():
    recipe = interrupted(split_by="position")
    del recipe["data"]["split_by"]
    run = Run(load_recipe(recipe | {"model": {"weights": "run/last.ckpt"}}).recipe, Path())
    assert run.recipe.data.split_by == "position"


def test_a_damaged_tensor_is_noticed():
    compress.save(model := nn.Linear(100, 100), torch.zeros(2, 100), path := Path("a.ckpt"))
    content = path.read_bytes()
    path.write_bytes(content[:20_000] + bytes(512) + content[20_512:])
    with pytest.raises(InputError, match=r"damaged.*CRC"):
        compress.load(path, model)
