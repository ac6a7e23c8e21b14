"""The flags of Distiller's compress_classifier.py, as a recipe."""

import argparse
import logging
from pathlib import Path
from typing import Any

from compress.distiller.architectures import PREPROCESSING, dataset_of, model_name
from compress.distiller.arguments import Keys
from compress.distiller.quantizers import POST_TRAINING
from compress.distiller.schedules import load_schedule
from compress.errors import InputError, under

log = logging.getLogger(__name__)
QE_MODES = {
    "sym": "SYMMETRIC",
    "sym_restr": "SYMMETRIC_RESTRICTED",
    "asym_s": "ASYMMETRIC_SIGNED",
    "asym_u": "ASYMMETRIC_UNSIGNED",
}
_QE_ARGUMENTS = {
    "qe_bits_acts": "bits_activations",
    "qe_bits_wts": "bits_parameters",
    "qe_clip_acts": "clip_acts",
    "qe_clip_n_stds": "clip_n_stds",
    "qe_per_channel": "per_channel_wts",
    "qe_stats_file": "model_activation_stats",
    "qe_mode": "mode",
}


def recipe_for(args: argparse.Namespace) -> Keys:
    optimizer = {"name": "sgd", "lr": args.lr, "momentum": args.momentum, "weight_decay": args.weight_decay}
    train = {"epochs": 0 if args.evaluate else args.epochs, "optimizer": optimizer, "validate_every": 1}
    recipe: Keys = {
        "seed": args.seed,
        "device": _device(args),
        "model": {"name": model_name(args.arch), "weights": _weights(args)},
        "data": _data(args),
        "train": train | ({"log_every": f"{args.print_freq} steps"} if args.print_freq else {}),
        "track": {"keep": args.num_best_scores},
    }
    policies = _policies(args.compress) if args.compress else []
    if args.evaluate and not recipe["model"]["weights"]:
        raise InputError("--evaluate needs a trained model. Add --pretrained or --resume-from.")
    policies += _quantization(args)
    if args.kd_teacher:
        recipe["teacher"], lesson = _distillation(args)
        policies.append(lesson)
    else:
        _require_unset(args, "kd_", "--kd-teacher")
    recipe["schedule"] = {"policies": policies} if policies else None
    if args.resume_from and not (args.reset_optimizer or args.evaluate or args.summary or args.sense):
        _continue(recipe, args.resume_from)
    return recipe


def _continue(recipe: Keys, path: Path) -> None:
    """Change the recipe to train only the epochs after the checkpoint's, with the checkpoint's optimizer settings."""
    from compress.distiller import checkpoints
    from compress.models.weights import read_tensors

    with under("--resume-from"):
        content = read_tensors(path, checkpoints.PICKLED_PACKAGES)
        if not checkpoints.is_checkpoint(content) or not isinstance(content.get("epoch"), int):
            raise InputError(
                f"{path} has no epoch of Distiller's to resume from. Add --reset-optimizer to start from its weights. "
                "One of our own runs continues with: nncompress --resume DIR"
            )
        first, train = content["epoch"] + 1, recipe["train"]
        if first >= train["epochs"]:
            raise InputError(f"{path} has done {first} epochs already. Raise --epochs, or add --reset-optimizer.")
    train["epochs"] -= first
    for group in (content.get("optimizer_state_dict") or {}).get("param_groups", [])[:1]:
        saved = group | {"lr": group.get("initial_lr", group["lr"])}
        train["optimizer"] |= {key: saved[key] for key in ("lr", "momentum", "weight_decay") if key in saved}
    if schedule := recipe["schedule"]:
        schedule["first_epoch"] = first
        if "teacher" in recipe:
            schedule["policies"][-1]["start"] = max(schedule["policies"][-1]["start"] - first, 0)
    log.warning(f"Resuming from epoch {first} with the checkpoint's optimizer settings, but without its momentum.")


def _require_unset(args: argparse.Namespace, prefix: str, needed: str) -> None:
    for name, value in vars(args).items():
        if name.startswith(prefix) and value is not None:
            raise InputError(f"--{name.replace('_', '-')} has no effect without {needed}. Add that, or remove this.")


def _policies(source: Path | Keys) -> list[Keys]:
    return [entry.model_dump(exclude_defaults=True) for entry in load_schedule(source)[0].policies]


def _device(args: argparse.Namespace) -> str:
    if args.gpus is not None and not args.gpus.isdecimal():
        raise InputError("--gpus takes one GPU here. For several, save the recipe with --dry-run and use --workers.")
    return "cpu" if args.cpu else "auto" if args.gpus is None else f"cuda:{args.gpus}"


def _weights(args: argparse.Namespace) -> str | None:
    files = [path for path in (args.resume_from, args.resume, args.exp_load_weights_from) if path]
    if len(files) > 1:
        raise InputError("give only one of --resume-from, --resume and --exp-load-weights-from.")
    if args.reset_optimizer and not files:
        raise InputError("--reset-optimizer has no effect without --resume-from. Add that, or remove this.")
    return str(files[0]) if files else "pretrained" if args.pretrained else None


def _data(args: argparse.Namespace) -> Keys:
    dataset = dataset_of(args.arch)
    data: dict[str, Any] = {"name": "folder" if dataset == "imagenet" else dataset, "path": str(args.data)}
    data |= {"batch_size": args.batch_size, **PREPROCESSING[dataset]}
    if args.validation_split:
        data["holdout"] = args.validation_split
    else:
        log.warning("--vs 0 would choose the best epoch on the test split, so a validation split is held out anyway.")
    if args.workers is not None and dataset != "imagenet":
        log.warning(f"{dataset} is held in memory, so -j starts no workers.")
    return data | ({"workers": args.workers, "flip": True} if dataset == "imagenet" else {})


def _quantization(args: argparse.Namespace) -> list[Keys]:
    if not args.quantize_eval:
        _require_unset(args, "qe_", "--quantize-eval")
        return []
    if not args.evaluate:
        raise InputError("--quantize-eval quantizes for --evaluate. Add that.")
    given = {theirs: value for flag, theirs in _QE_ARGUMENTS.items() if (value := getattr(args, flag)) is not None}
    if args.qe_config_file:
        if given:
            raise InputError("--qe-config-file takes the place of the other --qe flags. Move their values into it.")
        return _policies(args.qe_config_file)
    given |= {"mode": QE_MODES[args.qe_mode or "sym"], "clip_acts": (args.qe_clip_acts or "none").upper()}
    return _policies({"quantizers": {"command_line": {"class": POST_TRAINING} | given}})


def _distillation(args: argparse.Namespace) -> tuple[Keys, Keys]:
    distill, student = (0.5 if weight is None else weight for weight in (args.kd_distill_wt, args.kd_student_wt))
    if abs(distill + student - 1) > 1e-9:
        total = distill + student
        raise InputError(f"--kd-dw and --kd-sw must add up to 1, not {total:g}. Scale them, and --lr the other way.")
    if args.kd_teacher_wt:
        raise InputError("--kd-tw must be 0, since the teacher is not trained.")
    if not (args.kd_resume or args.kd_pretrained):
        raise InputError("the teacher would be untrained. Add --kd-resume or --kd-pretrained.")
    teacher = {"model": {"name": model_name(args.kd_teacher), "weights": str(args.kd_resume or "pretrained")}}
    lesson = {"temperature": 1.0 if args.kd_temp is None else args.kd_temp, "weight": distill}
    return teacher, {"distill": lesson, "start": args.kd_start_epoch or 0}
