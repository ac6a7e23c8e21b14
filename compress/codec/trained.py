"""Encoding a `siren` model that a recipe has trained.

Zeros stay zero, and the model's own quantization grid is kept if the rate allows.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compress.codec.container import boundary, pack
from compress.codec.network import MAX_MAGNITUDE, Bands, Layout, LimitError, Matrix, Network, byte_budget, rounded
from compress.codec.rendering import TILE, Features, evaluate, render_tensors, tensors_of
from compress.core.devices import seeded
from compress.core.resizing import fit_image
from compress.core.state import is_quantized
from compress.data.images import open_image, to_pixels
from compress.data.standard import SAMPLES
from compress.errors import InputError
from compress.pipeline.stored import checkpoint_path
from compress.quantization.quantized import quantizers_of
from compress.training import checkpoint

_FINEST, _COARSEST = 1e-5, 1e6
_ADDED_ERROR = 0.02
"""Without a target rate, rounding may increase the MSE by this fraction, which is 0.09 dB."""
_ERROR_WITHOUT_PICTURE = 1e-5
_PROBE_STEP = 1e-3
_LARGEST_OFFSET = 65_504


@dataclass
class Trained:
    """A model converted to the file's layout, but not yet rounded.

    `grids` has the quantization steps of the tensors that are already quantized.
    """

    layout: Layout
    tensors: list[Tensor]
    grids: list[Tensor | None]
    offset: tuple[float, ...]
    picture: Tensor | None

    def render(self) -> Tensor:
        return render_tensors(self.layout, self.tensors, self.offset)


def load_trained(path: Path, image: Path | None = None) -> Trained:
    """Load a checkpoint's `siren` model and its picture.

    `image` defaults to the picture that the checkpoint's recipe names, if that still exists.
    """
    path = checkpoint_path(path)
    stored = checkpoint.read(path)
    if (name := (stored["model"] or {}).get("name")) != "siren":
        held = f"the model {name}" if name else "a model that it does not name"
        raise InputError(f"{path} holds {held}. --from needs a run of `task: siren` with the built-in `siren` model.")
    model: Any = checkpoint.rebuild(stored)
    tensors, grids, offset = _in_file_terms(model)
    if not all(tensor.isfinite().all() for tensor in tensors) or not (offset.abs() <= _LARGEST_OFFSET).all():
        raise InputError(f"{path} holds weights that are NaN or huge. Train again, with a lower learning rate.")
    if len(offset) not in (1, 3) or "size" not in stored["metadata"]:
        raise InputError(f"{path} was not fitted to a grey or colour picture. Train it with `task: siren`.")
    height, width = stored["metadata"]["size"]
    layout = Layout(height, width, len(offset), Bands(tuple(model.bands.tolist())), tuple(map(len, tensors[:-2])))
    try:
        layout.check_limits()
    except LimitError as error:
        raise InputError(f"{path} has {error}. Train a smaller network, or on a smaller picture.") from None
    picture = _picture(image, (stored["recipe"] or {}).get("data", {}), layout)
    return Trained(layout, tensors, grids, tuple(offset.half().tolist()), picture)


def _picture(given: Path | None, data: dict[str, Any], layout: Layout) -> Tensor | None:
    path = given or Path(data.get("path") or SAMPLES / "cat.png")
    if given is None and not path.is_file():
        return None
    image = open_image(path)
    image = fit_image(image, data["size"], 1, "bicubic") if data.get("size") else image
    if image.size != (layout.width, layout.height):
        raise InputError(
            f"{path} has {image.width}×{image.height} pixels, but the network was fitted to "
            f"{layout.width}×{layout.height}. Name the picture that it was trained on."
        )
    return to_pixels(image, layout.channels)


def _effective(model: nn.Module, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the weight and bias that a layer computes with, and its quantization steps if a file can keep them."""
    if is_quantized(model):
        for layer in quantizers_of(model).layers:
            if layer.name == name and layer.enabled:
                form = layer.integer_form()
                by_row = form.smoothing is None and form.group_size is None
                fits = by_row and form.weight.abs().max() <= MAX_MAGNITUDE
                weight, bias = form.dequantized()
                return weight, bias, form.scale.flatten() if fits else None
    linear: Any = model.get_submodule(name)
    return linear.weight, linear.bias, None


@torch.no_grad()
def _in_file_terms(model: Any) -> tuple[list[Tensor], list[Tensor | None], Tensor]:
    """Convert a `siren` model into the file's tensors, their quantization steps and the output offset.

    It folds in ω, maps the outputs from -1..1 to 0..1, and puts the row's inputs before the column's.
    """
    names = [*(f"layers.{index}" for index in range(len(model.layers))), "output"]
    matrices, biases, grids = [], [], []
    for name in names:
        gain = 0.5 if name == "output" else model.omega
        weight, bias, grid = _effective(model, name)
        matrices.append(weight * gain)
        biases.append(bias * gain)
        grids.append(None if grid is None else grid * gain)
    waves = 2 + torch.arange(4 * model.frequencies).view(2, 2, model.frequencies)  # sine or cosine, axis, band
    matrices[0] = matrices[0][:, [index for axis in (0, 1) for index in (axis, *waves[:, axis].flatten().tolist())]]
    return [*matrices, torch.cat(biases[:-1])[None]], [*grids, None], biases[-1] + 0.5


class _Rounder:
    """Chooses each tensor's quantization step so that saving one bit adds the same output error in every tensor.

    The error is measured on a random sample of pixels.
    """

    def __init__(self, trained: Trained) -> None:
        self.trained, layout, generator = trained, trained.layout, seeded("rounding")
        self.numbers = torch.randint(layout.pixels, (TILE,), generator=generator)
        self.features = Features(layout).of(self.numbers)
        self.outputs = evaluate(trained.tensors, self.features)
        self.steps = []
        for index, tensor in enumerate(trained.tensors):
            noise = (torch.rand(tensor.shape, generator=generator) - 0.5) * (tensor != 0) * _PROBE_STEP
            harm = self.error([*trained.tensors[:index], tensor + noise, *trained.tensors[index + 1 :]])
            share = max(1, int(tensor.count_nonzero())) / layout.parameters
            self.steps.append(_PROBE_STEP * math.sqrt(share / max(harm, 1e-20)))

    def error(self, tensors: list[Tensor]) -> float:
        return float((evaluate(tensors, self.features) - self.outputs).square().mean())

    def tolerable_error(self) -> float:
        if (picture := self.trained.picture) is None:
            return _ERROR_WITHOUT_PICTURE
        colours = picture.flatten(1)[:, self.numbers].t() / 255
        shown = (self.outputs + torch.tensor(self.trained.offset)).clamp(0, 1)
        return _ADDED_ERROR * float((shown - colours).square().mean())

    def coded(self, coarseness: float) -> Network:
        trained, matrices = self.trained, list[Matrix]()
        for tensor, grid, unit in zip(trained.tensors, trained.grids, self.steps, strict=True):
            step = max(unit * coarseness, float(tensor.abs().max()) / MAX_MAGNITUDE)
            # Requantizing adds error, so keep the model's own grid unless the new step is at least 1.5 times as large.
            steps = grid.numpy() if grid is not None and step < 1.5 * float(grid.mean()) else step
            matrices.append(rounded(tensor.numpy(), steps))
        return Network(trained.layout, matrices, trained.offset)


def encode_trained(trained: Trained, bpp: float | None = None) -> bytes:
    """Return the most accurate file within `bpp` or, without `bpp`, the smallest that loses at most about 0.1 dB."""
    rounder = _Rounder(trained)
    if bpp is None:
        limit = rounder.tolerable_error()
        coarseness = boundary(lambda each: rounder.error(tensors_of(rounder.coded(each))) <= limit, _FINEST, 1.0, 10)
    else:
        budget = byte_budget(bpp, trained.layout.pixels, len(pack(rounder.coded(_COARSEST))))
        coarseness = boundary(lambda each: len(pack(rounder.coded(each))) <= budget, _COARSEST, _FINEST, 14)
    return pack(rounder.coded(coarseness))
