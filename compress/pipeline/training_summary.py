"""The keys of a report that say how its model was made: `best`, `front`, `pinned`, `training` and `notes`."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from compress.core.policy import Policy
from compress.graph.costs import model_sparsity
from compress.tasks.task import Task
from compress.training.loop import Trainer
from compress.training.tracker import Entry


def pinned_layers(policies: Iterable[Policy]) -> list[dict[str, str]]:
    """Return the layers that the policies have skipped, each with its policy and reason."""
    return [
        {"layer": name, "policy": policy.plan.action, "reason": reason}
        for policy in policies
        for name, reason in policy.plan.pinned.items()
    ]


def summarize_training(trainer: Trainer) -> dict[str, Any]:
    tracker, timeline, notes = trainer.checkpointer.tracker, trainer.timeline, []
    epochs, seconds = timeline.epoch(trainer.scheduler.steps_done), max(trainer.progress["seconds"], 1e-9)
    if traffic := trainer.traffic():
        traffic["compute_seconds"] = seconds - traffic["compression_seconds"] - traffic["communication_seconds"]
    waiting = trainer.progress["data_seconds"] / seconds
    if waiting > 0.5 and seconds > 2:
        notes.append(
            f"Training waited for data {waiting:.0%} of the time. Raise data.workers or data.memory_mb, or set "
            "data.cache."
        )
    if not tracker.ranked()[0].meets_targets:
        notes.append(
            "The exported entry does not meet the schedule's targets: track.order or track.floor ranked it first."
        )
    if trainer.scheduler.steps_done < timeline.total:
        notes.append(f"Stopped early, after {epochs} of {timeline.epochs} epochs.")
    details = {"data_wait_share": waiting, "workers": trainer.group.size, **trainer.replays(), **traffic}
    return {
        "best": [_described(entry, timeline.epoch(entry.step)) for entry in tracker.ranked()],
        "front": [_described(entry, timeline.epoch(entry.step)) for entry in tracker.front],
        "pinned": pinned_layers(trainer.scheduler.policies),
        "training": _speed(trainer.task, epochs, seconds) | details,
        "notes": notes,
    }


def summarize_one_shot(
    task: Task, model: nn.Module, metric: float, epochs: float = 0, seconds: float = 0
) -> dict[str, Any]:
    """Return the keys of `summarize_training` for a model that has no trainer, and so only one entry."""
    entry = _described(Entry(round(epochs * task.steps_per_epoch()), model_sparsity(model), metric, True), epochs)
    return {"best": [entry], "front": [entry], "pinned": [], "training": _speed(task, epochs, seconds), "notes": []}


def _described(entry: Entry, epoch: float) -> dict[str, Any]:
    return entry._asdict() | {"epoch": epoch, "sparsity": round(entry.sparsity, 7)}


def _speed(task: Task, epochs: float, seconds: float) -> dict[str, Any]:
    return {
        "device": str(task.device),
        "epochs": epochs,
        "seconds": seconds,
        "images_per_second": epochs * task.size_of("train") / max(seconds, 1e-9),
        "data_wait_share": 0.0,
        "workers": 1,
        "replayed": False,
        "replayed_steps": 0,
        "not_replayed_because": None,
    }
