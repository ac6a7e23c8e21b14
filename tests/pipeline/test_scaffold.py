from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

from compress.models.catalog import build_model


@pytest.mark.parametrize(("classes", "is_trained"), [(None, True), (3, True), (2, False)])
def test_init_writes_pretrain_only_for_a_model_that_needs_a_new_head(cli, classes, is_trained):
    for number in range(24):
        folder = Path("photos", str(number % classes) if classes else "")
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (28, 28), 10 * number).save(folder / f"{number}.png")
    torch.save(build_model("lenet5", {"num_classes": 3}).state_dict(), "own.pt")
    Path("own.py").write_text(
        "from compress.models.catalog import build_model\n"
        "def net(num_classes=3):\n    return build_model('lenet5', {'num_classes': num_classes})\n"
    )
    status, _, errors = cli("init", "--model", "own.py:net", "--weights", "own.pt", "--data", "photos", "-o", "project")
    assert status == 0, errors
    assert ("pretrain" not in yaml.safe_load(Path("project/recipe.yaml").read_text())) == is_trained
