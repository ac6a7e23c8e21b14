"""`search.json`: how a search was started and what it has found, which is all that resuming needs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from compress.answers.evaluation import Drop
from compress.core.files import write_file
from compress.errors import InputError
from compress.optimizing.given import DATA, MODEL
from compress.optimizing.goal import Goal
from compress.optimizing.trial import Candidate, Precision, Trial
from compress.pipeline.folder import SEARCH_FORMAT, SEARCH_RECORD, read_versioned

_REPAIR = "Start the search again, in another folder."
_PRECISIONS_OF_FORMAT_1: dict[str, Precision] = {
    "float": "float",
    "int8": "careful",
    "int8, with the most sensitive layers in float": "sensitive in float",
}


@dataclass
class Record:
    recipe: dict[str, Any]
    goal: Goal
    seconds: float
    """The time limit, over all resumptions."""
    spent: float = 0
    candidates: list[Candidate] = field(default_factory=list)
    best: str = ""
    """The file of the best candidate so far, if any meets the goal."""

    @property
    def can_resume(self) -> bool:
        """Whether the search can be resumed. It can't if the model or the data was passed in Python."""
        return {self.recipe["model"]["name"], self.recipe["data"]["name"]}.isdisjoint({MODEL, DATA})

    def write(self, folder: Path) -> None:
        write_file(folder / SEARCH_RECORD, json.dumps({"format": SEARCH_FORMAT} | asdict(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_versioned(folder / SEARCH_RECORD, SEARCH_FORMAT, _REPAIR)
        try:
            stored = _from_format_1(stored) if stored["format"] == 1 else stored
            candidates = list(map(_candidate, stored["candidates"]))
            goal = Goal(**stored["goal"])
            return cls(stored["recipe"], goal, stored["seconds"], stored["spent"], candidates, stored["best"])
        except (KeyError, TypeError):
            raise InputError(
                f"{folder / SEARCH_RECORD} is damaged, or was not written by nncompress. {_REPAIR}"
            ) from None


def _candidate(stored: dict[str, Any]) -> Candidate:
    parsed: dict[str, Any] = {"trial": Trial(**stored["trial"]), "drop": stored["drop"] and Drop(**stored["drop"])}
    return Candidate(**stored | parsed)


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert a record of format 1.

    That format had no trials, so its pruned files still compete but don't guide the strategy. Its drops were wrong for
    some kinds of answer, so they are left out, and each file is evaluated again.
    """
    candidates = []
    for each in stored["candidates"]:
        kept = {key: each[key] for key in ("name", "file", "figures", "checks", "epochs")}
        trial = {"precision": _PRECISIONS_OF_FORMAT_1.get(each["name"], "unknown")}
        candidates.append(kept | {"trial": trial, "drop": None, "seconds": {"export": each["seconds"]}})
    best = next((each["file"] for each in candidates if each["name"] == stored["best"]), "")
    return stored | {"candidates": candidates, "best": best}
