"""The search's folder: each candidate's files, and the best so far as an ordinary run."""

import filecmp
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from compress.config.spelling import option
from compress.core.bundle import bundle_files, copy_bundle
from compress.core.files import copy_file, write_file
from compress.core.ownership import LEDGER, adopt, claim, remove_own_files, require_unclaimed
from compress.data.text import write_tokenizer
from compress.errors import InputError
from compress.optimizing.budget import Policies
from compress.optimizing.record import Record
from compress.optimizing.trial import Candidate
from compress.pipeline.experiment import Experiment
from compress.pipeline.folder import DEPLOY, RUN_FILES, SEARCH_RECORD, require_no_run, require_room_to_deploy
from compress.pipeline.resuming import require_unchanged
from compress.training import checkpoint

BASELINE, _CANDIDATES, _SCHEDULE = "baseline", "candidates", "schedule.yaml"
_WORKING_FILES = (SEARCH_RECORD, _CANDIDATES, BASELINE)
_RESULTS = (*RUN_FILES, _SCHEDULE)
_COPIED = (_SCHEDULE, "metrics.jsonl", "recipe.yaml")
_OUTDATED_BY_A_NEW_BEST = ("report.json", "report.html", "last.ckpt")


def require_room(folder: Path) -> None:
    """Raise if a new search would replace a run, or any file that the toolkit did not write."""
    require_no_run(folder)
    require_room_to_deploy(folder)
    adopt_released_search(folder)
    require_unclaimed(folder, (*_WORKING_FILES, *_RESULTS))


def claim_room(folder: Path) -> None:
    """Check the folder with `require_room`, and record the search's working files as the toolkit's own."""
    require_room(folder)
    claim(folder, _WORKING_FILES)


def adopt_released_search(folder: Path) -> None:
    """Mark an old search's files as the toolkit's own. Early releases kept no such list, so its record is used."""
    if (folder / LEDGER).exists() or not (folder / SEARCH_RECORD).is_file():
        return
    with suppress(InputError):  # Then the record is the user's, and `require_unclaimed` says so.
        has_result = Record.read(folder).best
        adopt(folder, (*_WORKING_FILES, *_RESULTS) if has_result else _WORKING_FILES)


class CandidateStore:
    """Keeps the candidates' files and the record, and copies the best candidate to the top of the folder."""

    def __init__(self, folder: Path, record: Record, experiment: Experiment) -> None:
        self.folder, self.record, self.tokenizer_files = folder, record, experiment.tokenizer_files
        self.seconds_to_resume = 0.0
        """The time that a resumed search spends outside its trials."""
        if not record.best:
            require_unclaimed(folder, self.tokenizer_files)
            return
        self._require_unedited()
        self.publish()
        require_unchanged(checkpoint.read(folder / "best.ckpt"), experiment.header())

    @property
    def history(self) -> list[Candidate]:
        return self.record.candidates

    @property
    def best(self) -> Candidate | None:
        return next((each for each in self.history if each.file and each.file == self.record.best), None)

    @property
    def _is_float_best(self) -> bool:
        return self.best is self.history[0]

    def path_of(self, candidate: Candidate) -> Path:
        return self.folder / candidate.file

    def new_folder(self) -> Path:
        """Return a path for the next candidate's files. It is created when the first of them is written."""
        return next(path for number in count(1) if not (path := self.folder / _CANDIDATES / str(number)).exists())

    def describe(self, candidate: Candidate, policies: Policies, experiment: Experiment) -> None:
        """Write the schedule and the recipe that reproduce a candidate's file."""
        own = self.path_of(candidate).parent
        text = yaml.safe_dump({"policies": policies}, sort_keys=False, default_flow_style=None, width=120)
        write_file(own / _SCHEDULE, f"# Found by a search, as '{candidate.name}'. It is yours to edit.\n{text}")
        write_file(own / "recipe.yaml", experiment.recipe.as_yaml())
        (own / "metrics.jsonl").touch()

    def gains_of(self, candidate: Candidate) -> str:
        faster, smaller = (self.history[0].figures[key] / candidate.figures[key] for key in ("latency_ms", "bytes"))
        speed = f"{faster:.2f}× as fast as" if faster >= 1 else f"{1 / faster:.2f}× slower than"
        return f"{speed} float and {smaller:.2f}× smaller"

    def describe_best(self) -> str:
        if (best := self.best) is None:
            return "none"
        return best.name if best is self.history[0] else f"'{best.name}', measured at {self.gains_of(best)}"

    def add(self, candidate: Candidate) -> None:
        self.history.append(candidate)
        self.record.write(self.folder)

    def add_as_best(self, candidate: Candidate, model: nn.Module, header: dict[str, Any]) -> None:
        """Add a candidate as the new best. Its checkpoint is written before the record, so a crash loses nothing."""
        entry = {key: value for key, value in candidate.summary["best"][0].items() if key != "epoch"}
        content = header | checkpoint.snapshot_of(model) | {"entry": entry}
        checkpoint.write(self.path_of(candidate).parent / "best.ckpt", content)
        claim(self.folder, _RESULTS)
        self._remove_outdated()
        self.record.best = candidate.file
        self.add(candidate)
        self.publish()

    def withdraw_best(self) -> None:
        """Take the best candidate's copies off the top of the folder. Its own folder keeps them."""
        assert self.best
        (self.folder / "best.ckpt").replace(self.path_of(self.best).parent / "best.ckpt")
        self._remove_outdated(*_COPIED, *(file.name for file in bundle_files(self.folder / "model.onnx")))
        self.record.best = ""

    def _remove_outdated(self, *others: str) -> None:
        for name in (*others, *_OUTDATED_BY_A_NEW_BEST):
            (self.folder / name).unlink(missing_ok=True)
        remove_own_files(self.folder / DEPLOY)

    def publish(self) -> None:
        """Copy the best candidate's files to the top of the folder, if that has not been finished yet."""
        if self.best is None or not (stored := self.path_of(self.best).parent / "best.ckpt").exists():
            return
        for name in _COPIED:
            copy_file(stored.parent / name, self.folder / name)
        copy_bundle(self.path_of(self.best), self.folder / "model.onnx", may_link=self._is_float_best)
        if not (self.folder / "baseline.onnx").exists():
            copy_bundle(self.path_of(self.history[0]), self.folder / "baseline.onnx", may_link=True)
        if not all((self.folder / name).exists() for name in self.tokenizer_files):
            claim(self.folder, self.tokenizer_files)
            write_tokenizer(self.tokenizer_files, self.folder)
        stored.replace(self.folder / "best.ckpt")
        (stored.parent / "last.ckpt").unlink(missing_ok=True)  # Format 1 kept one.

    def _require_unedited(self) -> None:
        """Raise if the user has edited a file that a better candidate would replace."""
        known = [self.path_of(each).parent for each in self.history if each.file]
        for name in (_SCHEDULE, "recipe.yaml"):
            copies = [own / name for own in known if (own / name).exists()]
            path = self.folder / name
            if copies and path.exists() and not any(filecmp.cmp(path, copy, shallow=False) for copy in copies):
                raise InputError(
                    f"{path} has been edited, and resuming the search would replace it. Move it away, or run "
                    f"it as a recipe with another {option('out')}."
                )
