"""The layout, the manual and the released formats stay true."""

import ast
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import compress
from compress.core.modules import relative_error
from compress.pipeline.recipes import load_recipe
from tests.data.test_data import class_folders
from tests.helpers import ROOT, train_only, trainer_for

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_imports_point_down_the_documented_layout():
    layers = [line.partition("  ")[0].split() for line in blocks(DOCS / "architecture.md", "text")[0].splitlines()]
    depth = {name: index for index, names in enumerate(layers) for name in names}
    for path in (ROOT / "compress").rglob("*.py"):
        own = path.relative_to(ROOT / "compress").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.partition(".")[0] == "compress"
                and not own.startswith("__")
            ):
                for other in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert other == own or depth[other] > depth[own], f"{path} imports {other}"


def test_the_reference_is_in_step_with_the_settings():
    reference = runpy.run_path(str(DOCS / "write_reference.py"))["generated"]()["reference.md"]
    assert (DOCS / "reference.md").read_text(encoding="utf-8") == reference, "run python docs/write_reference.py"
    schema = (DOCS / "recipe.schema.json").read_text(encoding="utf-8")
    assert [key for key in re.findall(r"(?m)^\| `(\w+)`", reference) if f'"{key}"' not in schema] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manuals_recipes_are_valid():
    snippets = [yaml.safe_load(text) for page in (PAGES[0], DOCS / "distributed.md") for text in blocks(page, "yaml")]
    assert len([trainer_for({"train": {"optimizer": "sgd"}} | snippet) for snippet in snippets]) == 3


@pytest.mark.parametrize("code", blocks(DOCS / "python.md", "python"), ids=range(3))
def test_the_manuals_python_runs(code, no_page):
    namespace = {}
    exec(code, namespace)
    assert isinstance(namespace["model"], torch.nn.Module)


@pytest.mark.parametrize("page", ["tutorial.md", "commands.md", "training.md"])
def test_the_manuals_commands_run(page, cli, no_page):
    """With less data, and a model that needs no download."""
    class_folders("photos")
    for line in "".join(blocks(DOCS / page, "sh")).splitlines():
        line = line.replace("timm/resnet18.a1_in1k", "mobilenet_v3_tiny")
        line += " --set data.limit=128 --set pretrain.epochs=1 --set train.epochs=2" * (
            "--recipe agp" in line and "profile" not in line
        )
        status, _, errors = cli(*shlex.split(line.replace("--max-bytes 40000 --max-drop 5", "--max-macs 2e6"))[1:])
        assert status == 0, (line, errors)


def test_a_run_of_format_1_opens_and_resumes(no_page):
    fixture = ROOT / "tests/fixtures/run-1"
    expected = torch.load(fixture / "outputs.pt")
    assert relative_error([compress.load(fixture / "best.ckpt")(expected["inputs"])], [expected["outputs"]]) < 0.02
    last = train_only(load_recipe(fixture / "recipe.yaml").recipe.as_data(), shutil.copytree(fixture, Path("run")))
    assert last["training"]["progress"]["finished"] and last["training"]["scheduler"]["steps_done"] == 12
