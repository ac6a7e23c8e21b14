"""The keys of a recipe's `export` block."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from compress.config.schema import OneOrMany, PositiveCount, Settings
from compress.config.targets import TARGETS, TargetName
from compress.errors import InputError

NO_FLOAT16_WITH_INTEGERS = "float16 is for a model that is not quantized. Remove this key, or the quantization."


class ExportSettings(Settings):
    target: TargetName = "portable"
    """The runtime to quantize and export for."""
    precision: Literal["float32", "float16"] = "float32"
    """`float16` halves a float model for GPUs and browsers. Its inputs and outputs stay float32, and so do the
    operators whose values leave float16's range on the calibration data."""
    pack: bool | None = None
    """Store sparse and 4-bit weights compactly. Default: as far as the target can unpack them."""
    batch: PositiveCount | None = None
    """Fix the batch axis at this size. Default: it is free."""
    free_axes: dict[str, Annotated[list[PositiveCount], OneOrMany]] = {}
    """Further axes that may have any size, by input, as in `{input: [2, 3]}`. A text's length is free without it."""
    cache: bool | None = None
    """Give a model that generates a KV cache. An encoder-decoder then becomes two files. Default: on in a run that
    judges generation, and off in `compress.export`."""
    merge_padding: bool = False
    """Make Whisper's files average the padding after a clip, in groups of 0.3 seconds. Short clips then run faster,
    and a few words may change."""
    latency_batch: PositiveCount | None = None
    """The batch size that latency is measured at. Default: 64, or 1 for large images, text and ONNX files, or
    4,096 coordinates."""
    latency_threads: PositiveCount = 1
    """The number of threads that latency is measured with."""

    @property
    def packs(self) -> bool:
        return self.pack is not False and TARGETS[self.target].packs

    @property
    def packs_four_bits(self) -> bool:
        return self.pack is not False and TARGETS[self.target].four_bits

    @property
    def may_cache(self) -> bool:
        """Whether these settings allow a KV cache, which needs dynamic shapes and float32."""
        return self.cache is not False and not (self.batch or self.free_axes or self.precision == "float16")

    def for_baseline(self) -> Self:
        """Return the settings for the plain float32 file that all others are compared with."""
        return self.model_copy(update={"pack": False, "precision": "float32", "merge_padding": False})

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.pack and not TARGETS[self.target].packs:
            raise InputError(f"the {self.target} target can't unpack sparse weights. Remove this key.", ("pack",))
        if self.cache and not self.may_cache:
            problem = "a file with a KV cache is in float32 and has free sizes."
            raise InputError(f"{problem} Remove this key, or batch, free_axes and precision.", ("cache",))
        if self.batch:
            self.refuse("with a fixed batch", "latency_batch")
        return self


def timing_overrides(batch: int | None, threads: int | None) -> list[tuple[str, int]]:
    """Convert the `batch` and `threads` options of `optimize` into recipe overrides."""
    given = {"export.latency_batch": batch, "export.latency_threads": threads}
    return [(key, value) for key, value in given.items() if value is not None]
