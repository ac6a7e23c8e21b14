"""The answer of an image-to-image model, such as a denoiser or an upscaler: a picture."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.core.answer import Answer, Examples, Figures, NameOf, Reading, mean_of_each, random_signs
from compress.core.inputs import tensors_in
from compress.core.statistics import Columns, Statistics
from compress.errors import InputError

_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))

# Without targets, the original's own PSNR has to be assumed. These are guesses from what denoisers and upscalers
# usually reach, in dB. A model whose output resembles its input is taken to improve on that input by a fixed gain.
_USUAL_PSNR = 32.0
_USUAL_GAIN = 8.0
_RESEMBLES_ABOVE, _HIGHEST_ASSUMED = 12.0, 42.0


def psnr(mse: Tensor) -> Tensor:
    """Return the PSNR for a mean squared error of pixels in 0..1. Identical images get 100 dB, not infinity."""
    return mse.clamp_min(1e-10).log10() * -10


class Picture(Answer):
    kind = "image"
    summary = "a picture"
    usual_outputs = ("reconstruction", "sample")
    metric = "psnr"
    unit = "dB of PSNR"
    row_name = "images"
    enough_examples = 50
    free_axes = (2, 3)

    black, white = _USUAL_RANGES[0]
    assumed_psnr = _USUAL_PSNR

    def check(self, outputs: Any, examples: Examples) -> None:
        shape = self.select(outputs).shape
        if len(shape) < 3:
            raise self.misfit(shape, "[batch, channels, height, width]")
        if examples.targets is not None and examples.targets.shape[1:] != shape[1:]:
            sizes = f"pictures of shape {list(shape[1:])}, but the targets have {list(examples.targets.shape[1:])}"
            raise InputError(f"the model gives {sizes}. Check the pairs' order, and data.channels.", ("model",))

    def _fit_range(self, pictures: Tensor) -> None:
        """Set `black` and `white` to the first usual range that fits, with some overshoot, or else to min and max."""
        pixels = pictures.flatten()[:: 1 + pictures.numel() // 2**20].float().nan_to_num()
        low, high = pixels.quantile(pixels.new_tensor([0.02, 0.98])).tolist()
        for black, white in _USUAL_RANGES:
            margin = 0.2 * (white - black)
            if black - margin <= low and high <= white + margin and (white == 1 or high > 16):
                self.black, self.white = black, white
                return
        self.black, self.white = float(pixels.min()), float(pixels.max())

    def fit_targets(self, targets: Iterable[Tensor]) -> bool:
        self._fit_range(torch.cat([each.flatten() for each in targets]))
        return True

    def fit(self, original: Iterable[tuple[Reading, Examples]]) -> None:
        pairs = [(reading.values, tensors_in(examples.inputs)[0]) for reading, examples in original]
        self._fit_range(torch.cat([output.flatten() for output, _ in pairs]))
        if all(output.shape == given.shape for output, given in pairs):
            likeness = float(torch.cat([psnr(self._errors(output, given)) for output, given in pairs]).mean())
            if likeness > _RESEMBLES_ABOVE:
                self.assumed_psnr = min(likeness + _USUAL_GAIN, _HIGHEST_ASSUMED)

    def _errors(self, picture: Tensor, wanted: Tensor) -> Tensor:
        """Return each image's mean squared error, for pixels that are scaled to 0..1 and clamped, as when saved."""
        difference = picture.clamp(self.black, self.white) - wanted.clamp(self.black, self.white)
        return mean_of_each((difference / (self.white - self.black)).square())

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return F.mse_loss(self.select(outputs).float(), targets.float()) / (self.white - self.black) ** 2

    def imitation_loss(self, student: Reading, soft_targets: list[Tensor], temperature: float) -> Tensor:
        return F.mse_loss(student.values, soft_targets[0]) / (self.white - self.black) ** 2

    def fisher_projection(self, reading: Reading, generator: torch.Generator) -> Tensor:
        pixels = reading.values
        scale = (self.white - self.black) * pixels[0].numel() ** 0.5
        total: Tensor = (pixels * random_signs(pixels, generator)).sum() / scale
        return total

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        wanted = examples.targets.float()
        errors = self._errors(self.select(outputs).float(), wanted)
        flat = mean_of_each(wanted).view(-1, *[1] * (wanted.ndim - 1)).expand_as(wanted)
        return {"psnr": psnr(errors), "loss": errors, "flat_psnr": psnr(self._errors(flat, wanted))}

    def metrics(self, rows: Statistics) -> Figures:
        return {"psnr": rows.mean("psnr"), "loss": rows.mean("loss")}

    def default_bound(self, baseline: float | None) -> float:
        return 0.1

    def chance(self, rows: Statistics) -> float:
        return float(rows.mean("flat_psnr"))

    def is_guessing(self, rows: Statistics) -> bool:
        return not float(rows.mean("psnr")) > min(self.chance(rows), 40)

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        errors = self._errors(reading.values, original.values)
        variance = original.values.flatten(1).var(1, correction=0) / (self.white - self.black) ** 2
        return {"divergence": errors, "variance": variance, "change": errors}

    def agreement(self, rows: Statistics) -> Figures:
        """Return the R² of the pixels against the original's, in percent, and the PSNR between the two."""
        unexplained = rows.mean("divergence") / rows.mean("variance").clamp_min(1e-10)
        return {"agreement": 100 * (1 - unexplained), "psnr_to_baseline": psnr(rows.mean("divergence"))}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        """Estimate the fall in PSNR, assuming that the MSE from the original adds to the original's own MSE."""
        return self.assumed_psnr - psnr(10 ** (-self.assumed_psnr / 10) + after.mean("divergence"))

    def suspected_drop(self, estimate: float, divergence: float, has_targets: bool) -> float:
        return 0.0 if has_targets else estimate

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        if "psnr" in after:
            was, now = (f"{rows['psnr'][row]:.2f} dB" for rows in (before, after))
            return {"label": None, "baseline": was, "compressed": now}
        return {"label": None, "baseline": "", "compressed": f"{psnr(after['change'][row]):.1f} dB from the baseline's"}

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        found = f"The file's pictures have a PSNR of {psnr(after.mean('divergence')):.1f} dB against the baseline's."
        if has_targets:
            return [found]
        return [
            f"{found} The estimate assumes that the baseline reaches {self.assumed_psnr:.0f} dB. To measure the drop, "
            f"give pairs of input and target pictures."
        ]

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        if "crop_mode" not in about:
            return super().usage_lines(about)
        return [
            f"levels = (output[0].transpose(1, 2, 0) - {self.black:g}) / {self.white - self.black:g}",
            "result = Image.fromarray((255 * levels.clip(0, 1)).round().astype(np.uint8).squeeze())",
            "result.save('result.png')",
        ]

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"answer_range": [self.black, self.white]}
