"""Short names for a run's model and data, without local directory paths."""

from pathlib import Path

from compress.config.data import DataSettings
from compress.config.models import HUB, is_hub_id, is_onnx_file
from compress.config.usercode import names_code


def model_title(name: str, model: object) -> str:
    if names_code(name):
        return type(model).__name__
    if is_onnx_file(name):
        return Path(name).name
    if not name.startswith(HUB):
        return name
    return inner if is_hub_id(inner := name.removeprefix(HUB)) else Path(inner).name


def data_title(settings: DataSettings) -> str:
    if settings.name in ("folder", "table", "arrays", "image") and settings.path:
        return Path(settings.path).name
    return "your data" if names_code(settings.name or "") else str(settings.name)
