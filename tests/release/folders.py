"""Moves what a run stored to another folder. Recipes, records and checkpoints hold absolute paths."""

import torch
from torch.utils._pytree import tree_map_only

PLACEHOLDER = "/PROJECT"
"""Stands in the fixtures for the folder in which the release wrote them."""


def replace_paths(folder, old, new):
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".yaml"):
            path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
        elif path.suffix == ".ckpt":
            torch.save(tree_map_only(str, lambda text: text.replace(old, new), torch.load(path)), path)
