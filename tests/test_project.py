"""The layout, the manual and the released formats stay true."""

import ast
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
import yaml

import compress
from compress.core.modules import relative_error
from compress.pipeline.recipes import load_recipe
from tests.data.test_data import class_folders
from tests.helpers import ROOT, train_only, trainer_for
from tests.texts import save_bert, write_reviews

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@cache
def modules():
    """The syntax tree of each module of the package, by its dotted name."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("compress/**/*.py")}
    return {name.removesuffix(".__init__"): ast.parse(path.read_bytes()) for name, path in paths.items()}


def imported_names(module):
    """Wherever the import stands: at the top, in a function or under TYPE_CHECKING."""
    for node in ast.walk(modules()[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(module):
    return {name if name in modules() else name.rpartition(".")[0] for name in imported_names(module)} & set(modules())


def test_imports_point_down_the_documented_layout():
    layers = [line.partition("  ")[0].split() for line in blocks(DOCS / "architecture.md", "text")[0].splitlines()]
    depth = {name: index for index, names in enumerate([["__main__"], ["compress"], *layers]) for name in names}
    package = {module: module.split(".")[:2][-1] for module in modules()}
    assert set(package.values()) == set(depth)
    upward = [
        f"{module} imports {other}"
        for module in modules()
        for other in imported_modules(module)
        if package[other] != package[module] and depth[package[other]] <= depth[package[module]]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    imports = {module: imported_modules(module) for module in modules()}
    assert set(TopologicalSorter(imports).static_order()) == set(modules())


def test_at_most_four_modules_lie_outside_the_packages():
    assert len(list(ROOT.glob("compress/*.py"))) <= 4


def test_config_imports_no_torch():
    own = [module for module in modules() if module.startswith("compress.config")]
    assert own and [name for module in own for name in imported_names(module) if name.startswith("torch")] == []


def private_torch_names(module):
    layer = torch.nn.Conv2d(1, 1, 1)
    of_objects = {*dir(layer), *dir(layer.weight), *dir(torch.optim.SGD(layer.parameters())), *dir(torch.fx.Graph())}
    nodes = list(ast.walk(modules()[module]))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {ast.unparse(node) for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {f"self.{node.name}" for node in nodes if isinstance(node, ast.FunctionDef)}
    yield from (name for name in imported_names(module) if re.match(r"torch.*\._[^_]", name))
    for node in attributes:
        if re.match(r"_[^_]", node.attr):
            text = ast.unparse(node)
            is_own = text in own and text.startswith("self.")
            if re.match(r"(torch|nn|F|fx|dist)\.", text) or (node.attr in of_objects and not is_own):
                yield text


def test_torchs_private_names_are_used_in_one_module():
    found = {module: names for module in modules() if (names := list(private_torch_names(module)))}
    assert found.pop("compress.core.internals") and found == {}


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


@pytest.mark.parametrize(
    "code", [*blocks(DOCS / "python.md", "python"), *blocks(DOCS / "optimize.md", "python")], ids=range(4)
)
def test_the_manuals_python_runs(code, no_page):
    namespace = {}
    exec(code, namespace)
    assert isinstance(namespace["model"], torch.nn.Module)


@pytest.mark.parametrize("page", ["tutorial.md", "commands.md", "training.md"])
@pytest.mark.long
def test_the_manuals_commands_run(page, cli, no_page):
    """With less data, and a model that needs no download."""
    class_folders("photos"), save_bert("bert"), write_reviews("reviews.csv")
    Path("net.py").write_text("from tests.helpers import small_cnn as net")
    for line in "".join(blocks(DOCS / page, "sh")).splitlines():
        line = re.sub(r"optimize timm/\S+ \S+", "optimize net.py:net photos --speedup 0.5", line)
        line = line.replace("timm/resnet18.a1_in1k", "mobilenet_v3_tiny")
        line = re.sub(r"distilbert/\S+", "transformers/bert", line)
        line += " --set data.limit=128 --set pretrain.epochs=1 --set train.epochs=2" * (
            "--recipe agp" in line and "profile" not in line
        )
        status, _, errors = cli(*shlex.split(line)[1:])
        assert status == 0, (line, errors)


@pytest.mark.long
def test_the_readmes_commands_run(cli, no_page):
    """The installation is only checked for its extras, and `make` says what it would run."""
    install, optimize, run, test = "".join(blocks(PAGES[0], "sh")).splitlines()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"\w+", install)) - {"pip", "install", "other", "extras"} <= extras.keys()

    save_bert("bert"), write_reviews("sst2/train.csv"), write_reviews("sst2/dev.csv", 40)
    status, output, _ = cli(*shlex.split(re.sub(r"distilbert/\S+", "bert", optimize))[1:], "--seconds", 30)
    # A random model does not fit the labels, so its accuracy is estimated and the table has no row for it.
    assert status == 0 and "top-1 accuracy" in output and "size (MB)" in output
    assert list(Path().glob("runs/*/deploy/onnx/model.onnx"))

    def made_by(line):
        command = ["make", "--dry-run", "--no-print-directory", "-C", ROOT, shlex.split(line, comments=True)[1]]
        return shlex.split(subprocess.check_output(command, text=True).splitlines()[-1])

    assert made_by(test)[1:3] == ["-m", "pytest"]
    _, script, option, recipe = made_by(run)
    shorter = ["--set", "data.limit=128", "--set", "pretrain.epochs=1", "--set", "train.epochs=2"]
    assert (ROOT / script).exists() and cli(option, ROOT / recipe, *shorter)[0] == 0


def test_a_run_of_format_1_opens_and_resumes(no_page):
    fixture = ROOT / "tests/fixtures/run-1"
    expected = torch.load(fixture / "outputs.pt")
    assert relative_error([compress.load(fixture / "best.ckpt")(expected["inputs"])], [expected["outputs"]]) < 0.02
    last = train_only(load_recipe(fixture / "recipe.yaml").recipe.as_data(), shutil.copytree(fixture, Path("run")))
    assert last["training"]["progress"]["finished"] and last["training"]["scheduler"]["steps_done"] == 12
