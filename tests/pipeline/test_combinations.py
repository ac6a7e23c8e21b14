"""Each kind of policy, alone and with all that it may meet, through train, kill, resume and export."""

import contextlib
import itertools
import json
import pickle
from pathlib import Path

import pytest
import torch

import compress
from compress.config.schedule import PolicySpec
from compress.core.layers import layer_weights
from compress.core.modules import predict, relative_error
from compress.exporting.runtime import OnnxModel
from compress.pipeline import launch, results
from compress.training import checkpoint
from compress.training.metrics_log import read_metrics
from tests.helpers import Killed, killed_after, killed_at, same_state, tiny_recipe, train_only, trainer_for, zeros

POLICIES = {
    "filter": [{"prune": {"pattern": "filter", "sparsity": 0.25, "ramp": "linear", "criterion": "taylor"}, "end": 1}],
    "thin": [{"prune": {"pattern": "channel", "sparsity": 0.5}, "start": 1}, {"thin": {}, "start": 1}],
    "agp": [{"prune": {"sparsity": 0.6, "ramp": "cubic", "scope": "global"}, "start": 1, "end": 3}],
    "regularize": [{"regularize": {"method": "group_lasso", "pattern": "filter"}}],
    "distill": [{"distill": {}}],
    "qat": [{"quantize": {"method": "qat", "weight_bits": 4}, "start": 2}],
    "ptq": [{"quantize": {"method": "ptq"}}],
}
WEIGHTS = {
    "classification": ["conv1.weight", "conv2.weight", "fc1.weight"],
    "siren": ["layers.0.weight", "layers.1.weight", "layers.1.weight"],
}


def examples(weights):
    """The policies that count in epochs name their tensors, which differ with the model."""
    first, second, third = weights
    lasso = {"tensors": {second: 1e-3}, "method": "group_lasso", "groups": "channel", "zero_by": "max"}
    return POLICIES | {
        "mask": [{"mask": {"tensors": {third: 0.3}, "initial_sparsity": 0.1}, "end": 2}],
        "penalize": [{"penalize": lasso}],
        "shrink": [
            {"mask": {"tensors": {first: 0.25}, "group": "filter"}, "epochs": [0]},
            {"shrink": {}, "epochs": [1]},
        ],
        "pact": [{"fake_quantize": {"method": "pact", "weight_bits": 8, "activation_bits": 8, "clip_decay": 0.01}}],
        "learning_rate": [{"learning_rate": {"curve": "exponential", "gamma": 0.8}}],
    }


EXAMPLES = examples(WEIGHTS["classification"])
QUANTIZERS, NARROWING = {"qat", "ptq", "pact"}, {"filter", "thin", "shrink"}
REFUSED = dict.fromkeys(itertools.combinations(sorted(QUANTIZERS), 2), "quantized once")
REFUSED |= {("pact", name): "can't be removed from a fake-quantized model" for name in sorted(NARROWING)}
TOGETHER = [
    [name for name in EXAMPLES if not any({name, quantizer} == set(pair) for pair in REFUSED)]
    for quantizer in sorted(QUANTIZERS)
]
"""Each quantizer with everything that may go with it."""
RUNS = [("classification", [name]) for name in EXAMPLES]
RUNS += [("siren", [name]) for name in ("thin", "qat", "ptq")] + [
    (task, names) for task in WEIGHTS for names in TOGETHER
]


def test_no_kind_and_no_pair_is_left_out():
    kinds = PolicySpec.model_fields.keys() - {
        "start",
        "end",
        "every",
        "epochs",
        "bypass",
    }  # it needs blocks, and has its own test
    assert {PolicySpec.parse(policies[-1]).kind for policies in EXAMPLES.values()} == kinds
    for pair in itertools.combinations(EXAMPLES, 2):
        assert any(set(pair) <= set(names) for names in (*TOGETHER, *REFUSED)), pair


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baselines")
    for task in ("classification", "siren"):
        train_only(tiny_recipe(task=task), folder / task)
    return folder


@pytest.fixture
def baseline_exported_once(baselines, task, monkeypatch):
    """Every run of a task would write and check the same baseline.onnx."""
    write, kept = results.write_checked, baselines / task / "exported.pickle"

    def write_or_copy(model, example, path, *rest, **keys):
        if path.name != "baseline.onnx":
            return write(model, example, path, *rest, **keys)
        if not kept.exists():
            kept.write_bytes(pickle.dumps((write(model, example, path, *rest, **keys), path.read_bytes())))
        checks, content = pickle.loads(kept.read_bytes())
        path.write_bytes(content)
        return checks

    monkeypatch.setattr(results, "write_checked", write_or_copy)


def check_resuming(recipe, steps, export=True):
    whole = train_only(recipe, Path("whole"))
    recipe = recipe | {"train": recipe["train"] | {"checkpoint_every": "1 steps"}}
    Path("run").mkdir()
    for step in steps:
        with pytest.raises(Killed), killed_at(step):
            train_only(recipe, Path("run"))
    report = launch.resume(Path("run")) if export else train_only(recipe, Path("run"))
    resumed = checkpoint.read(Path("run/last.ckpt"))
    assert same_state(resumed["state"], whole["state"])
    entries = [[(e["step"], e["metric"]) for e in run["training"]["tracker"]["entries"]] for run in (resumed, whole)]
    assert entries[0] == entries[1]
    return report


@pytest.mark.parametrize(("task", "names"), RUNS, ids=[f"{task}-{'+'.join(names)}" for task, names in RUNS])
@pytest.mark.long
def test_policies_combine(names, task, baselines, baseline_exported_once, no_page):
    policies = [policy for name in names for policy in examples(WEIGHTS[task])[name]]
    recipe = tiny_recipe(*policies, task=task, model={"weights": str(baselines / task / "best.ckpt")})
    report = check_resuming(recipe, steps=[2, 8])
    assert report["best"][0]["meets_targets"] and all(check["passed"] for check in report["checks"])
    assert ("quantization" in report) == bool(QUANTIZERS & set(names))
    assert (report["compressed"]["macs"] < report["baseline"]["macs"]) == bool(NARROWING & set(names))
    assert "agp" not in names or report["compressed"]["sparsity"] > 0.595
    example = checkpoint.example_for(checkpoint.read(Path("run/best.ckpt")))
    assert (
        relative_error([OnnxModel(Path("run/model.onnx"))(example)], predict(compress.load("run/best.ckpt"), example))
        < 0.05
    )


@pytest.mark.parametrize("names", TOGETHER, ids="+".join)
@pytest.mark.long
def test_blocks_are_bypassed_before_all_the_others(names):
    model = {"name": "resnet20_cifar", "args": {"width": 4}}
    torch.save(compress.models.build("resnet20_cifar", width=4, in_channels=1).state_dict(), "start.pt")
    others = examples(["layer2.0.conv1.weight", "layer3.0.conv1.weight", "layer3.0.conv2.weight"])
    policies = [{"bypass": {"targets": "layer?.?"}}, *(policy for name in names for policy in others[name])]
    recipe = tiny_recipe(
        *policies, model=model | {"weights": "start.pt"}, data={"limit": 24, "batch_size": 8, "size": 8}
    )
    check_resuming(recipe, steps=[8], export=False)
    assert len(layer_weights(compress.load("run"))) == 8


EVERYTHING = [*POLICIES["thin"], *POLICIES["agp"], *POLICIES["regularize"], *POLICIES["qat"]]


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16"},
        {"precision": "fp16", "clip_grad_norm": 1.0},
        {"accumulate": 3},
        {"activation_checkpointing": 2},
        {"activation_checkpointing": ["conv*", "relu2"]},
        {"ema": 0.9},
        {"channels_last": False, "lr_schedule": {"name": "plateau", "patience": 1}},
        {"optimizer": {"name": "muon"}, "early_stopping": {"patience": 1}},
        {"optimizer": {"name": "adafactor"}},
    ],
    ids=json.dumps,
)
@pytest.mark.long
def test_each_training_option_works_with_every_policy(options, baselines):
    lesson = {"distill": {"features": [{"student": "relu2"}, {"student": "fc1"}]}}
    weights = {"weights": str(baselines / "classification" / "best.ckpt")}
    recipe = tiny_recipe(*EVERYTHING, lesson, model=weights, data={"crop": 2, "flip": True}, train=options)
    check_resuming(recipe, steps=[1, 4, 7], export=False)
    assert (
        sum(zeros(compress.load("run/best.ckpt")).values())
        >= 0.6 * sum(w.numel() for w in layer_weights(compress.load("run")).values()) - 1
    )


def test_a_kill_at_any_step_of_any_stage_changes_nothing():
    recipe = tiny_recipe(
        *POLICIES["agp"],
        {"distill": {"teacher": ["teacher", "baseline"]}},
        train={"checkpoint_every": "1 steps"},
        pretrain={"epochs": 2},
        teacher={"model": {"args": {"widths": [4, 4, 8]}}, "train": {"epochs": 1}},
        control=True,
    )
    whole = train_only(recipe, Path("whole"))
    kills = 0
    while (
        not Path("run/best.ckpt").exists()
        or not checkpoint.read(Path("run/last.ckpt"))["training"]["progress"]["finished"]
    ):
        with contextlib.suppress(Killed), killed_after(2):
            train_only(recipe, Path("run"))
        kills += 1
    assert kills >= 16 and same_state(checkpoint.read(Path("run/last.ckpt"))["state"], whole["state"])
    lines = [
        [(line["stage"], line["step"]) for line in read_metrics(Path(run, "metrics.jsonl"))] for run in ("run", "whole")
    ]
    assert lines[0] == lines[1]


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ([{"thin": {}}], "nothing has been pruned by then"),
        ([{"thin": {}}, *POLICIES["filter"]], "nothing has been pruned by then"),
        *(([*EXAMPLES[first], *EXAMPLES[second]], message) for (first, second), message in REFUSED.items()),
        ([{"quantize": {"method": "qat"}}, *EXAMPLES["shrink"]], "once QAT has begun"),
        ([{"quantize": {"method": "qat"}}, *POLICIES["thin"]], "once QAT has begun"),
        (
            [{"penalize": {"tensors": {"conv1.weight": 0.1}, "method": "group_variance", "groups": "channel"}}],
            "has no variance",
        ),
        ([{"distill": {}}], "no 'baseline' to learn from"),
    ],
)
def test_orders_that_make_no_sense_are_refused(policies, message):
    with pytest.raises(compress.InputError, match=message):
        trainer_for(tiny_recipe(*policies))
