"""The keys of a recipe's `data` block."""

import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from compress.config.schema import Count, Globs, OneOrMany, Positive, PositiveCount, Settings, Share, Sparsity
from compress.config.spelling import setting
from compress.config.usercode import names_code
from compress.errors import InputError, suggest

NAMES = (
    "fashion-mnist-sample",
    "fashion-mnist",
    "mnist",
    "cifar10",
    "cifar100",
    "tiny-imagenet",
    "folder",
    "table",
    "arrays",
    "image",
    "shapes",
    "random",
)
CONLL_SUFFIXES = (".conll", ".iob", ".iob2")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx", ".txt", *CONLL_SUFFIXES)
TEXT_KEYS = ("tokenizer", "max_length", "pairs", "pooling", "prompt")
PREPROCESSING = (
    *("channels", "channel_order", "mean", "std"),
    *("size", "center_crop", "crop_mode", "fill", "interpolation", "resizing"),
)
IMAGE_KEYS = (*PREPROCESSING, "white", "memory_mb", "workers", "cache")
PoolingMode = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_WRITTEN_OUT = {"holdout", "split_seed", "limit", "memory_mb", "workers", "cache"}
"""These keys identify a recipe that a run has stored, since only such a recipe gives all of them."""


def table_suffix(path: Path) -> str | None:
    """Return the suffix that names a table's format, also before `.gz`, or None for any other file."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in TABLE_SUFFIXES else None


def _text_encoding(name: str) -> str:
    try:
        "text".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is not an encoding. Use Python's name, such as gbk, shift_jis or cp1251.") from None
    return name


def _known(name: str) -> str:
    if names_code(name):
        return name
    spelled = {known.replace("-", ""): known for known in NAMES}
    if (letters := name.lower().replace("-", "").replace("_", "")) not in spelled:
        raise ValueError(f"'{name}' is not a data set. {suggest(name, NAMES)} Your own is named file.py:factory.")
    return spelled[letters]


def _square(size: Any) -> Any:
    return size if size is None or isinstance(size, list) else [size, size]


def _fraction(value: Any) -> Any:
    return float(Fraction(value)) if isinstance(value, str) and re.fullmatch(r"\d+/[1-9]\d*", value) else value


_FRACTION = BeforeValidator(_fraction)


class DataSettings(Settings):
    name: Annotated[str, AfterValidator(_known)] | None = None
    """`fashion-mnist-sample`, `fashion-mnist`, `mnist`, `cifar10`, `cifar100`, `tiny-imagenet`, `folder`, `table`,
    `arrays` (an `.npz` file), `image`, `shapes`, `random` or `file.py:factory`. Default: the sample, `image` for SIREN,
    or `shapes` for segmentation."""
    path: str | None = None
    """The data's folder or file. Default: a cache, or the shipped sample."""
    args: dict[str, Any] = {}
    """Keyword arguments for a data factory."""
    inputs: Annotated[Globs, Field(min_length=1)] | None = None
    """A table's one or two text columns, numeric columns, or column of chats or of image or audio paths. Default: all
    but the target, if that is the only sensible reading."""
    target: str | None = None
    """The table's column to predict. Without it, models are judged against the baseline's answers."""
    decimal: Annotated[str, Field(pattern=r"^[.,]$")] | None = None
    """The table's decimal mark, `.` or `,`. Default: what its numbers show."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """The table's text encoding, such as `gbk`, `shift_jis` or `cp1251`. Default: UTF-8, UTF-16 or Windows-1252,
    whichever the file is."""
    tokenizer: str | None = None
    """A hub id or a saved folder, which for speech also has the feature extractor. Default: the model's."""
    language: str | None = None
    """The spoken language to give Whisper, such as `de` or `german`. Default: the one in the model's generation
    config, or else the one that it detects in each clip."""
    max_length: PositiveCount | None = None
    """Longer text is truncated to this many tokens, and running text is cut into windows of it. Default: a
    sentence-transformers model's own, 256 for a language model, or else the model's limit, up to 512."""
    pairs: bool | None = None
    """Whether two text columns form one input, or each text is one. Default: one input, except for an encoder, a
    tagger or a language model."""
    pooling: PoolingMode | list[PoolingMode] | None = None
    """How the tokens' outputs become an embedding. The results of a list are concatenated. Default: a
    sentence-transformers model's own, or else all tokens are compared."""
    prompt: str | None = None
    """What is put before each text of an encoder: the name of one of its prompts, or the text itself. Default: a
    sentence-transformers model's default prompt."""
    batch_size: PositiveCount | None = None
    """Examples per optimizer step, over all workers and accumulation. Default: 128, 32 for text, or for SIREN every
    pixel."""
    size: Annotated[
        Annotated[list[PositiveCount], Field(min_length=2, max_length=2)] | None, BeforeValidator(_square)
    ] = None
    """The images' side, or [height, width]. Default: the pretrained model's, else the data's own."""
    channels: Annotated[int, Field(ge=1)] | None = None
    """1 for grey, 3 for colour. Default: the model's, else the data's own."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """The order in which the model gets the colours, and in which `mean` and `std` are. Default: the pretrained
    model's, else `rgb`."""
    mean: Annotated[list[Annotated[float, _FRACTION]] | None, OneOrMany] = None
    """Subtracted from pixels in 0..1, per channel. Default: the pretrained model's, else measured on training
    images."""
    std: Annotated[list[Annotated[Positive, _FRACTION]] | None, OneOrMany] = None
    """Divides the pixels after that, with the same default. `1/255` with a mean of 0 leaves them in 0..255."""
    classes: PositiveCount | Globs | None = None
    """The number of classes, or their names in the order of the model's outputs."""
    center_crop: Annotated[Share, Field(gt=0)] | None = None
    """The share of an image file's shorter side that is kept. Default: the pretrained model's, else all."""
    crop_mode: Literal["center", "squash", "border", "letterbox"] | None = None
    """An image file of another aspect is cropped, stretched, padded on both sides, or fitted at the top left and padded
    with `fill`. Default: the pretrained model's, else `letterbox` for boxes and `center` for the rest."""
    fill: Annotated[Count, Field(le=255)] | None = None
    """The grey level around a picture in a letterbox. Default: 114."""
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] | None = None
    """How images are resized. Default: the pretrained model's, else `bilinear`."""
    resizing: Literal["direct", "torchvision", "transformers"] | None = None
    """`direct` crops and resizes an image file in one step. The others resize and then crop, pixel for pixel as that
    library does; timm does it as torchvision. Default: the pretrained model's library, else `direct`."""
    white: Positive | None = None
    """The value that is white in 16-bit and float image files. Default: 65535 for PNG and PGM; for TIFF, the lowest
    usual one that holds the whole data set."""
    crop: Count | None = None
    """Augmentation: crop at random after padding by this many pixels. Default: 4 for CIFAR and Tiny ImageNet, else
    0."""
    flip: bool | None = None
    """Augmentation: mirror half of the images. Default: on for CIFAR and Tiny ImageNet."""
    mix_words: Share | None = None
    """Augmentation for distillation: the share of training texts that get a span of another text and some masked
    words. Targets don't fit such texts, so the teacher must give the whole loss. Default: none."""
    holdout: Annotated[Sparsity, Field(gt=0)] = 0.1
    """The share of the training data, up to 5,000 examples, that becomes a missing validation or test split."""
    split_seed: Count = 0
    """Seeds those splits. It is separate from `seed`, so that runs with other seeds share them."""
    split_by: Literal["name", "position"] = "name"
    """How image files are drawn for those splits: by a hash of each one's path below `path`, so that other files
    don't matter, or by a shuffle of their list. Other examples have no names, and are always shuffled."""
    limit: PositiveCount | None = None
    """Use at most this many examples of each split, for a quick trial. For `random`, how many there are."""
    evaluation_limit: PositiveCount | None = None
    """Like `limit`, but only for the validation and test splits."""
    memory_mb: Count = 2048
    """Image files that decode to more than this are streamed, not held on the device."""
    workers: Count | None = None
    """The processes that load streamed data. Default: up to 8 for image files, none for a factory's data."""
    cache: bool = False
    """Keep streamed image files decoded on the disk."""

    @model_validator(mode="before")
    @classmethod
    def _keep_stored_splits(cls, data: Any) -> Any:
        """Default to `split_by: position` for a run that was stored without that key, since it was split that way."""
        has_files = isinstance(data, dict) and data.get("name") in ("folder", "tiny-imagenet", "table")
        return {"split_by": "position"} | data if has_files and data.keys() >= _WRITTEN_OUT else data

    @model_validator(mode="before")
    @classmethod
    def _keep_stored_resizing(cls, data: Any) -> Any:
        """Default to `resizing: direct` for a run that was stored without that key.

        Such runs resized in one step, even for a pretrained model.
        """
        is_stored = isinstance(data, dict) and data.keys() >= _WRITTEN_OUT
        return {"resizing": "direct"} | data if is_stored and data.get("center_crop") else data

    @model_validator(mode="after")
    def _meaningful(self) -> Self:
        own_code = names_code(self.name or "")
        if not own_code:
            self.refuse("without a data factory", "args")
        if self.name in ("folder", "tiny-imagenet") and self.path is None:
            raise InputError(f"{self.name} needs the folder of the images here.", ("path",))
        if self.name == "arrays" and self.path is None:
            raise InputError("arrays needs the .npz file here.", ("path",))
        if self.crop_mode not in (None, "letterbox"):
            self.refuse(f"with crop_mode: {self.crop_mode}", "fill")
        if self.name != "table":
            text_keys = [key for key in TEXT_KEYS if (key, self.name) != ("tokenizer", "folder")]
            self.refuse("for data that is not a table", "inputs", "target", "decimal", "encoding", *text_keys)
            self.refuse("for data that is not a table", "mix_words")
        elif self.path is None:
            raise InputError(
                f"a table needs its file or folder here, as with {setting('data.path', 'reviews.csv')}.", ("path",)
            )
        elif self.target in (self.inputs or ()):
            raise InputError("is among the inputs too, so there would be nothing to predict.", ("target",))
        if self.name in ("random", "shapes", "fashion-mnist-sample"):
            self.refuse(f"for {self.name}", "path")
        if self.name not in ("folder", "tiny-imagenet", "table"):
            self.refuse("for data that is not a folder of images", "memory_mb", "cache", "split_by")
            if not own_code:
                self.refuse("for data that is not a folder of images", "workers", "white")
        if self.name == "image":
            kept = ("name", "path", "batch_size", "size", "channels")
            self.refuse("for a single image", *(key for key in type(self).model_fields if key not in kept))
        return self

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which the keys that are None take these values."""
        return self.model_copy(update={k: v for k, v in values.items() if getattr(self, k) is None}, deep=True)
