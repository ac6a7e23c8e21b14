import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from compress.config.sources import shipped
from compress.config.text import read_text
from compress.config.times import Timeline, Window
from compress.errors import InputError
from compress.pipeline.folder import discard_claim, locked
from compress.pipeline.recipes import load_recipe

RECIPE = """\
model: {name: lenet5}
data: {limit: 64}
train:
  epochs: 2
  optimizer: {name: sgd, lr: 0.0001}
schedule: schedule.yaml
"""
SCHEDULE = """\
policies:
  - prune:
      sparsity: 0.9
      ramp: cubic
      targets: [conv1]
    end: 2
"""


def write(recipe=RECIPE, schedule=SCHEDULE, folder=Path(), encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / "recipe.yaml").write_bytes(recipe.encode(encoding))
    (folder / "schedule.yaml").write_bytes(schedule.encode(encoding))
    return folder / "recipe.yaml"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("epochs: 2", "epocs: 2", "recipe.yaml:4: train.epocs: unknown key. Did you mean 'epochs'?"),
        ("epochs: 2", "epochs: two", "recipe.yaml:4: train.epochs: should be a valid integer"),
        ("epochs: 2", "epochs: true", "recipe.yaml:4: train.epochs: should be a valid integer"),
        ("epochs: 2", "epochs: -1", "recipe.yaml:4: train.epochs: should be greater than or equal to 0"),
        (
            "  epochs: 2",
            "  epochs: 2\n  epochs: 3",
            "recipe.yaml:5: train.epochs: duplicate key, first given on line 4",
        ),
        ("  epochs: 2", "\tepochs: 2", "recipe.yaml:4: this line has a tab"),
        ("epochs: 2", "epochs: !!python/object/apply:os.getcwd []", "recipe.yaml:4: train.epochs: the tag"),
        (
            "epochs: 2",
            "epochs: 2\n  validate_every: 30 s",
            "train.validate_every: a time in seconds would make the result",
        ),
        ("lenet5", "lenet", "recipe.yaml:1: model.name: 'lenet' is not a built-in model. Did you mean 'lenet5'?"),
        (
            "lenet5",
            "lenet5, args: {width: 3}",
            "recipe.yaml:1: model.args.width: lenet5 has no such argument. Did you mean 'widths'?",
        ),
        ("lenet5", "lenet5, weights: no.pt", "recipe.yaml:1: model.weights: "),
        (
            "lr: 0.0001",
            "momentm: 0.9",
            "recipe.yaml:5: train.optimizer.momentm: sgd has no such argument. Did you mean 'momentum'?",
        ),
        ("lr: 0.0001", "weight_decay: ", "recipe.yaml:5: train.optimizer.weight_decay: has no value"),
        ("epochs: 2", "epochs:", "recipe.yaml:4: train.epochs: has no value"),
        ("end: 2", "start:", "schedule.yaml:6: schedule.policies.0.start: has no value"),
        ("0.0001", "0,05", "recipe.yaml:5: train.optimizer: 0,05 has a comma"),
        ("0.9", "0,9", "schedule.yaml:3: schedule.policies.0.prune.sparsity: 0,9 has a comma"),
        ("epochs: 2", "epochs:4", "recipe.yaml:4: a colon needs a space after it. Write epochs: 4"),
        ("ramp: cubic", "ramp:cubic\n\n# why", "schedule.yaml:4: a colon needs a space after it. Write ramp: cubic"),
        ("{limit: 64}", "{limit:64}", "recipe.yaml:2: data: a colon needs a space after it. Write limit: 64"),
        ("{limit: 64}", "\n  limit:64", "recipe.yaml:2: data: a colon needs a space after it. Write limit: 64"),
        ("limit: 64", r'path: "C:\Users\x"', "recipe.yaml:2: between double quotes a backslash starts an escape"),
        ("limit: 64", r'path: "C:\temp"', "recipe.yaml:2: data.path: between double quotes a backslash"),
        ("model:", "```yaml\nmodel:", "recipe.yaml:1: YAML has no backticks"),
        ("schedule.yaml", "agpp.yaml", "recipe.yaml:6: schedule: "),
        (
            "0.9",
            "90",
            "schedule.yaml:3: schedule.policies.0.prune.sparsity: 90 is not between 0 and 1. "
            "For a percentage write 90%",
        ),
        (
            "cubic",
            "qubic",
            "schedule.yaml:4: schedule.policies.0.prune.ramp: 'qubic' is not a choice. Did you mean 'cubic'?",
        ),
        (
            "[conv1]",
            "[conv3]",
            "schedule.yaml:5: schedule.policies.0.prune.targets.0: 'conv3' matches no weight. Did you mean 'conv",
        ),
        ("[conv1]", "[*conv1]", "needs quotes"),
        ("end: 2", "end: 3", "schedule.yaml:6: schedule.policies.0.end: 3 is past the run's end"),
        ("    end: 2", "      end: 2", "schedule.yaml:6: schedule.policies.0.prune.end: belongs beside `prune`"),
        ("- prune", "- prun", "schedule.yaml:2: schedule.policies.0.prun: unknown key. Did you mean 'prune'?"),
    ],
)
def test_bad_input_names_the_file_line_key_and_fix(old, new, expected, cli):
    status, _, errors = cli("--recipe", write(RECIPE.replace(old, new), SCHEDULE.replace(old, new)), "--out", "run")
    assert status == 2 and expected in errors and "Traceback" not in errors and not Path("run").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_files_as_people_save_them_give_the_clean_result(encoding):
    recipe = "# café\n" + RECIPE.replace("0.0001", "1e-4").replace("sgd", "SGD").replace("lenet5", "LeNet5").replace(
        "epochs: 2", "epochs: 2.0"
    )
    schedule = SCHEDULE.replace("0.9", "90%").replace("cubic", "Cubic").replace("[conv1]", "conv1")
    messy = write(recipe.replace("\n", "\r\n"), schedule.replace("\n", "\r\n"), Path("mes modèles"), encoding)
    assert load_recipe(messy).recipe == load_recipe(write()).recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["seed: 1 # é", "seed: 1 # é\n", "data: {path: Müller}", "data: {path: años}\r\n"])
def test_a_short_file_keeps_its_one_accented_letter(text, encoding):
    assert read_text(write(text, encoding=encoding)) == text


def test_a_quoted_size_is_a_number():
    for size in ('"28"', '["28", 28]'):
        assert load_recipe(write(RECIPE.replace("limit: 64", f"size: {size}"))).recipe.data.size == [28, 28]


def test_a_long_flat_list_is_refused_unparsed_and_no_alias_is_blamed(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="more than 100,000 values"):
        patch.delattr("compress.config.reader._Loader")
        load_recipe(write("a: [" + "1," * 400_000 + "]"))
    monkeypatch.setattr("compress.config.reader.MAX_VALUES", 10)
    with pytest.raises(InputError, match="there are more than"):
        load_recipe(write("a:\n" + "- 1\n" * 11))


def test_numbers_may_be_text_as_pyyaml_and_quotes_leave_them():
    recipe = RECIPE.replace("lr: 0.0001", "lr: 1e-4, weight_decay: 5e-4")
    clean = load_recipe(write(recipe)).recipe
    assert load_recipe(yaml.safe_load(recipe)).recipe == clean
    quoted = write(recipe.replace("64", '"64"').replace("epochs: 2", "epochs: '2'"), SCHEDULE.replace("0.9", '"0.9"'))
    assert load_recipe(quoted).recipe == clean
    with pytest.raises(InputError, match="write 90%"):
        load_recipe(write(schedule=SCHEDULE.replace("0.9", '"90"')))


def test_anchors_merge_keys_and_an_unquoted_ratio():
    schedule = (
        "policies:\n  - prune: &shared {pattern: 2:4, targets: [fc1]}\n  - prune: {<<: *shared, targets: [conv2]}\n"
    )
    second = load_recipe(write(schedule=schedule)).recipe.policies[1].prune
    assert (second.pattern, second.targets) == ("2:4", ["conv2"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 5000, "nesting is limited"),
        ("#" * 1_000_001, "over the limit"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)),
            "aliases expand past",
        ),
        ("a: &a [*a]", "aliases expand past"),
        ("", "the file has none"),
        ("\x01\x02\x03", "not a text file"),
    ],
    ids=["nesting", "size", "aliases", "cycle", "empty", "binary"],
)
def test_absurd_files_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        load_recipe(write(text))


def test_overrides_reach_into_the_schedules_file_and_paths_follow_their_source(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    path = write(
        RECIPE.replace("{limit: 64}", "{name: folder, path: images}").replace("lenet5", "net.py:Net"),
        folder=Path("sub"),
    )
    recipe = load_recipe(path, [("schedule.policies.0.prune.sparsity", 0.8), ("model.weights", "w.pt")]).recipe
    assert recipe.policies[0].prune.sparsity == 0.8 and recipe.model.weights == str(tmp_path / "w.pt")
    assert (recipe.data.path, recipe.model.name) == (str(tmp_path / "sub/images"), f"{tmp_path}/sub/net.py:Net")
    assert load_recipe(path, [("data.path", "~/x")]).recipe.data.path == str(tmp_path / "home/x")
    with pytest.raises(InputError, match=r"overrides: .*a list of 1"):
        load_recipe(path, [("schedule.policies.1.end", 1)])


def test_pretraining_inherits_from_training():
    pretrain = load_recipe(write(), [("pretrain", {"optimizer": {"momentum": 0.5}})]).recipe.pretrain
    assert (pretrain.epochs, pretrain.optimizer.model_dump()) == (2, {"name": "sgd", "lr": 1e-4, "momentum": 0.5})


@pytest.mark.parametrize("name", shipped("recipes"))
def test_a_recipe_survives_being_written_out(name):
    recipe = load_recipe(name).recipe
    assert load_recipe(write(recipe.as_yaml())).recipe == recipe


def test_times_in_epochs_steps_and_shares():
    assert Timeline(10, 100).window(2.5, "70%", "20 steps") == Window(250, 700, 20)
    assert Timeline(10, 100).window(0, None, None) == Window(0, 1000, 10)
    assert Window(250, 700, 20).last_update == 690 and Window(250, 700, 20).progress(690) == 1


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--recipe", "agp", "--set", "trian.epochs=1"], ["search", "--help"]]
)
def test_help_and_typos_do_not_wait_for_torch(arguments):
    code = (
        "import sys, atexit; from compress.cli import main; atexit.register(lambda: "
        f"print('torch' in sys.modules)); main({arguments})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("False\n")


def test_a_schedule_warns_once_however_often_it_is_set_up(caplog):
    spec = load_recipe(write(schedule="policies: [{quantize: {method: ptq}, start: 1}]")).recipe.policies[0]
    for _ in range(3):
        spec.window(Timeline(2, 2))
    assert caplog.text.count("PTQ acts once") == 1


def test_a_command_shows_each_warning_once(cli):
    Path("t.csv").write_text("a,y\n" + "1,2.5\n" * 20 + "Total,50\n")
    assert cli("init", "--data", "t.csv", "-o", "project")[2].count("is a total") == 1


def test_a_refused_run_leaves_no_folder_where_open_files_cannot_be_removed(monkeypatch):
    unlink, release, released = Path.unlink, FileLock.release, []
    monkeypatch.setattr(FileLock, "release", lambda *given, **keys: released.append(release(*given, **keys)))
    monkeypatch.setattr(Path, "unlink", lambda p, **keys: unlink(p, **keys) if released or p.name != ".lock" else 1 / 0)
    with pytest.raises(InputError), locked(Path("run")):
        discard_claim(Path("run"))
        raise InputError("bad")
    assert not Path("run").exists()
