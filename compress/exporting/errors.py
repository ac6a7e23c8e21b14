"""The errors of an export, and the result of a check."""

from dataclasses import dataclass

from compress.errors import CheckError, CompressError, InputError, Key


@dataclass
class Check:
    name: str
    passed: bool
    detail: str


class Unexportable(CompressError):
    """torch can't write the model as ONNX."""


class ExportMismatch(CheckError):
    """The file failed a check."""

    def __init__(self, message: str, checks: list[Check]) -> None:
        CheckError.__init__(self, message)
        self.checks = checks


class FreeAxisError(ExportMismatch):
    """An axis can't be free. No file was written, and the export may succeed with that axis fixed."""


class NoOtherSizeError(FreeAxisError, InputError):
    """The settings declare an axis free, but the model itself accepts only one size on it."""

    def __init__(self, message: str, key: Key) -> None:
        InputError.__init__(self, message, key)
        self.checks = []
