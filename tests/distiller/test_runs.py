import collections
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import compress
from compress.core.state import state_of
from compress.data.standard import SAMPLES
from compress.errors import InputError
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from tests.distiller.loops import Loop, merged, ranked, schedule, thinner
from tests.helpers import Killed, killed_at, same_state, tiny_recipe, train_only, trainer_for

SPLICING = {
    "class": "SplicingPruner",
    "sensitivities": {"fc1.weight": 0.1},
    "low_thresh_mult": 0.9,
    "hi_thresh_mult": 1.1,
}
SURGERY = {
    "mask_on_forward_only": True,
    "use_double_copies": True,
    "keep_mask": True,
    "mini_batch_pruning_frequency": 2,
}
DECAY = schedule("lr_scheduler", {"class": "ExponentialLR", "gamma": 0.5})
APOZ = ranked("conv2.weight", kind="ActivationAPoZRankedFilterPruner")
MNIST = ("distiller", SAMPLES / "fashion-mnist", "-a", "simplenet_mnist", "--cpu", "--set", "data.limit=64")


@pytest.mark.parametrize(
    "source",
    [
        merged(schedule("pruner", SPLICING, SURGERY), DECAY),
        merged(schedule("pruner", APOZ, epochs=[0, 2]), thinner(dataset="mnist")),
        merged(schedule("quantizer", {"class": "PACTQuantizer", "bits_weights": 4, "act_clip_decay": 0.1}), DECAY),
    ],
)
def test_resuming_changes_nothing(source, tmp_path):
    recipe = tiny_recipe(train={"checkpoint_every": "1 step"}) | {"schedule": source}
    whole = train_only(recipe, tmp_path / "whole")
    with killed_at(5), pytest.raises(Killed):
        train_only(recipe, tmp_path / "parts")
    resumed = train_only(recipe, tmp_path / "parts")
    assert all(torch.equal(value, resumed["state"][name]) for name, value in whole["state"].items())


def test_overrides_and_errors_go_by_the_files_own_keys():
    Path("theirs.yaml").write_text(yaml.safe_dump(merged(schedule("pruner", ranked("conv1.weight")), DECAY)))
    recipe = load_recipe({"schedule": "theirs.yaml"}, [("schedule.pruners.it.desired_sparsity", 0.25)]).recipe
    assert recipe.policies[0].mask.tensors == {"conv1.weight": 0.25}
    with pytest.raises(InputError, match="sets the learning rate too"):
        load_recipe({"schedule": "theirs.yaml", "train": {"lr_schedule": "cosine"}})
    Path("theirs.yaml").write_text("policies: []\npruners:\n  it:\n    class: Nothing\n")
    with pytest.raises(InputError, match=r"theirs.yaml:4: schedule.pruners.it.class"):
        load_recipe({"schedule": "theirs.yaml"})


def test_converting_does_not_import_torch():
    Path("theirs.yaml").write_text(yaml.safe_dump(DECAY))
    code = "import sys, compress.cli; compress.cli.main(['convert', 'theirs.yaml']); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "exponential" in output and output.endswith("False\n")


def test_a_thinned_checkpoint_loads_without_its_pickled_classes(monkeypatch):
    source = merged(schedule("pruner", ranked("conv1.weight"), epochs=[0, 2]), thinner())
    loop = Loop(torch.nn.DataParallel(compress.models.build("simplenet_cifar")), source).epoch(0).epoch(1).epoch(2)
    recipe = collections.namedtuple("ThinningRecipe", "modules parameters", module="distiller.thinning")
    content = {
        "arch": "simplenet_cifar",
        "state_dict": loop.model.state_dict(),
        "optimizer_type": torch.optim.SGD,
        "extras": {"best_top1": np.float64(10)},
        "compression_sched": {"masks_dict": loop.scheduler.state_dict()["masks_dict"]},
        "thinning_recipes": [recipe({"module.conv1": {"out_channels": 3}}, {"conv1.weight": [(0, torch.arange(3))]})],
    }
    with monkeypatch.context() as patch:
        for name in ("distiller", "distiller.thinning"):
            patch.setitem(sys.modules, name, types.SimpleNamespace(ThinningRecipe=recipe, __spec__=None))
        torch.save(content, "best.pth.tar", _use_new_zipfile_serialization=False)
    loaded = load_recipe({"device": "cpu", "model": {"weights": "best.pth.tar"}, "data": {"limit": 8}}).recipe
    model = Experiment(loaded).initial.model
    assert (
        same_state(model.state_dict(), loop.model.module.state_dict())
        and (state_of(model).masks["conv1.weight"] == 0).sum() == 75
    )


def test_resume_from_goes_on_at_the_next_epoch(cli):
    state = compress.models.build("simplenet_mnist").state_dict()
    optimizer = {"param_groups": [{"lr": 0.001, "initial_lr": 0.08}]}
    content = {"epoch": 2, "arch": "simplenet_mnist", "is_parallel": False, "optimizer_state_dict": optimizer}
    torch.save(content | {"state_dict": state}, "checkpoint.pth.tar")
    agp = {"class": "AutomatedGradualPruner", "initial_sparsity": 0, "final_sparsity": 0.5, "weights": "conv1.weight"}
    Path("theirs.yaml").write_text(yaml.safe_dump(merged(schedule("pruner", agp), DECAY)))
    flags = ("--resume-from", "checkpoint.pth.tar", "--compress", "theirs.yaml", "--epochs", 4, "--dry-run")
    assert cli(*MNIST, *flags)[0] == 0
    trainer = trainer_for(next(Path("logs").glob("*/recipe.yaml")))
    assert trainer.timeline.epochs == 1 and trainer.step.optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
    trainer.fit(lambda: None)
    assert (trainer.model.conv1.weight == 0).sum() == 250


def test_the_verb_trains_and_saves_its_recipe(cli, no_page):
    Path("theirs.yaml").write_text(yaml.safe_dump(schedule("pruner", ranked("module.conv1.weight"))))
    status, _, errors = cli(*MNIST, "--epochs", 1, "-b", 32, "--lr", 0.01, "--compress", "theirs.yaml", "-n", "trial")
    assert status == 0 and errors.count("clipped") == 1, errors
    (folder,) = Path("logs").glob("trial___*")
    assert load_recipe(folder / "recipe.yaml").recipe.train.optimizer.lr == 0.01
    assert (compress.load(folder / "best.ckpt").conv1.weight == 0).sum() == 250
    trained = ("--resume-from", folder / "best.ckpt")
    assert "50.00%" in cli(*MNIST, *trained, "--summary", "sparsity")[1]
    assert "quantize to" in cli(*MNIST, *trained, "-e", "--quantize-eval", "--qe-bits-wts", 4, "--dry-run")[1]
    teacher = ("--kd-teacher", "simplenet_mnist", "--kd-resume", trained[1], "--kd-dw", 0.7, "--kd-sw", 0.3)
    assert "temperature 1, weight 0.7" in cli(*MNIST, *teacher, "--dry-run")[1]
    assert cli(*MNIST, *trained, "--sense", "filter", "--sense-range", 0, 0.6, 0.5, "-o", "sense")[0] == 0
    assert "conv1,0.5," in next(Path("sense").glob("*/sensitivity.csv")).read_text()


@pytest.mark.parametrize(
    "flags",
    [
        ("--thinnify",),
        ("--summary", "png"),
        ("--resume-from", "a.pth.tar"),
        ("--gpus", "0,1"),
        ("--kd-temp", "2"),
        ("--evaluate",),
    ],
)
def test_a_flag_without_an_equivalent_is_refused_by_name(cli, flags):
    status, _, errors = cli(*MNIST, *flags)
    assert status == 2 and flags[0] in errors and not Path("logs").exists()
