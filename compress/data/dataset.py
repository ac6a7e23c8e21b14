"""A data set ready for a task: three splits, fixed preprocessing, and batches that depend only on the step."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from compress.config.answer import GENERATED_KINDS
from compress.config.data import PREPROCESSING, DataSettings
from compress.core import devices
from compress.core.answer import AnswerContext
from compress.core.devices import derive_seed, seeded
from compress.core.inputs import Inputs, as_float32
from compress.core.plans import Numbers, PendingBatch
from compress.core.resizing import resize_tensors
from compress.core.samples import Batch
from compress.data import arrays, columns, custom, detection, folders, masks, picture_pairs, ports, speech, standard
from compress.data.batches import Batches
from compress.data.declared import Declared
from compress.data.forcing import TeacherForced
from compress.data.layout import images_below, is_audio, is_image
from compress.data.sources import Collection, Request
from compress.data.splits import complete_splits, describe
from compress.data.text import GENERATION_CONFIG, PROCESSOR, tokenizer_files
from compress.data.word_mixing import WordMixer
from compress.errors import InputError
from compress.generation.decoding import Decoding, end_tokens, unapplied_settings

log = logging.getLogger(__name__)
_LOADERS: dict[str, Callable[[DataSettings], Collection]] = {
    "fashion-mnist-sample": standard.fashion_sample,
    "fashion-mnist": standard.idx_data,
    "mnist": standard.idx_data,
    "cifar10": standard.cifar,
    "cifar100": standard.cifar,
    "random": standard.random_data,
    "shapes": masks.shapes,
    "tiny-imagenet": folders.tiny_imagenet,
}
_VALUES_FOR_STATISTICS = 1 << 24
_ROWS_FOR_STATISTICS = 8192


class Data:
    """A data set's train, validation and test splits, with their preprocessing.

    Inputs that are uint8 images are resized, augmented and normalized. Any others are passed on as they are.

    The data is read for a `kind` of answer, if that is known, and to fit what a trained `model` declares. `given` holds
    splits that were passed in Python.
    """

    def __init__(
        self,
        settings: DataSettings,
        device: torch.device,
        kind: str | None = "class",
        model: Declared | None = None,
        given: Mapping[str, Any] | None = None,
        use_targets: bool = True,
    ) -> None:
        if settings.name == "image":
            raise InputError("a single image is data for task: siren. Use `folder` for a set of images.", ("name",))
        model = model or Declared()
        collection = custom.collection_of(given, settings) if given else _collection(settings, kind, model)
        self.device, self.labelled, self.tokenizer = device, collection.labelled and use_targets, collection.tokenizer
        self.has_masks, self.marks_words, self.metadata = kind == "mask", collection.marks_words, collection.metadata
        self.audio_reader, self._generation_file = collection.audio_reader, model.generation_file
        if kind in GENERATED_KINDS and model.generation:
            _prepare_generation(collection, settings, model.generation)
        if self.audio_reader is None:
            settings.refuse("for data that is not speech", "language")
        self.splits = complete_splits(collection, settings)
        if self.labelled or not collection.labelled:
            is_numbered = (
                not self.labelled or given is not None or settings.name == "arrays"
            )  # then the model's names are the only ones
            self.labels = _labels(collection, settings) or (model.labels if is_numbered else None)
        else:
            self.labels = model.labels
        self.description = describe(self.splits, self.labels if self.labelled else None, collection.passed_over)
        self.settings = settings.with_defaults(collection.defaults)
        self.settings.inputs = collection.inputs or settings.inputs
        self._collection, self._modules = collection, model.sentence_modules if kind == "embedding" else None
        source, first = self.splits["train"].source, self._raw(1)
        self.keeps_padding = isinstance(source, Batches)
        """Whether the rows came padded, so that they must be evaluated with exactly that padding."""
        is_image = isinstance(first, Tensor) and first.dtype == torch.uint8 and first.ndim == 4
        self.is_pixels = is_image and not (isinstance(source, Batches) and source.is_prepared)
        self.signature = model.signature
        if self.signature:
            ports.require_inputs(self.signature, self.is_pixels, self.tokenizer is not None)
        self.has_channels_last = bool(
            self.is_pixels and self.signature and ports.picture_layout(self.signature) == "nhwc"
        )
        if self.is_pixels:
            self._settle_preprocessing(first)
        else:
            self.settings.refuse("for inputs that are not uint8 images", "crop", "flip", "channel_order", "fill")
            if unused := [key for key in ("size", "mean", "std") if getattr(settings, key) is not None]:
                log.warning(
                    "The data's tensors are passed on as they are: "
                    f"data.{', data.'.join(unused)} must describe what it "
                    "has done already. To have that done here, let it give PIL or uint8 images."
                )
        if self.tokenizer is None:
            self.settings.refuse("for inputs that are not text", "mix_words")

    @property
    def augments(self) -> bool:
        return bool(self.settings.crop or self.settings.flip or self.settings.mix_words)

    @cached_property
    def _word_mixer(self) -> WordMixer:
        assert self.settings.mix_words and self.settings.max_length
        return WordMixer(self.tokenizer, self.settings.mix_words, self.settings.max_length, self.device)

    def answer_context(self) -> AnswerContext:
        """Return what an answer needs to know of this data."""
        labels = self.labels and [*self.labels, *self._collection.tags_beyond_labels]
        has_groups = all(split.groups is not None for split in self.splits.values())
        tokenizer = self.tokenizer or self._collection.context.tokenizer
        context = replace(self._collection.context, labels=labels, tokenizer=tokenizer, has_groups=has_groups)
        return replace(context, channels_last=self.has_channels_last)

    def text_files(self) -> dict[str, bytes]:
        """Return the files of the tokenizer, sentence-transformers modules, feature extractor and generation config."""
        if (tokenizer := self.tokenizer or self._collection.context.tokenizer) is None:
            return {}
        files = tokenizer_files(tokenizer) | (self._modules.files if self._modules else {})
        if self.audio_reader:
            files[PROCESSOR] = self.audio_reader.extractor.to_json_string().encode()
        if self._generation_file:
            files[GENERATION_CONFIG] = self._generation_file
        if self._generation_file and self.settings.language:  # Other loaders must use the language that was judged.
            chosen = {"language": self.settings.language.lower().strip("<|> ")}
            files[GENERATION_CONFIG] = json.dumps(json.loads(self._generation_file) | chosen, indent=2).encode()
        return files

    def force_with(self, generate: Callable[[Inputs], list[int]]) -> None:
        """Set the function that generates an encoder-decoder's decoder inputs, for teacher forcing."""
        for source in self._collection.splits.values():
            if isinstance(source, TeacherForced):
                source.generate = generate

    def _raw(self, count: int) -> Inputs:
        train = self.splits["train"]
        numbers = train.numbers[torch.randperm(len(train), generator=seeded("statistics"))[:count]]
        return next(train.source.fetch([Request(numbers.numpy())], self.device)).ready(self.device).inputs

    def _settle_preprocessing(self, first: Tensor) -> None:
        settings = self.settings
        settings.channels, settings.size = settings.channels or first.shape[1], settings.size or list(first.shape[2:])
        if settings.channels != first.shape[1] and {settings.channels, first.shape[1]} != {1, 3}:
            raise InputError(f"images of {first.shape[1]} channels can't be given {settings.channels}.", ("channels",))
        if settings.channels != 3:
            settings.refuse("for images without colours", "channel_order")
        if settings.crop_mode != "letterbox":
            settings.refuse("without crop_mode: letterbox", "fill")
        self._resizes_tensors = list(first.shape[2:]) != settings.size
        if settings.mean is None or settings.std is None:
            count = max(1, _VALUES_FOR_STATISTICS // (settings.channels * settings.size[0] * settings.size[1]))
            std, mean = torch.std_mean(self._conform(self._raw(min(count, 2048))).float() / 255, (0, 2, 3))
            settings.mean = settings.mean or [round(value, 4) for value in mean.tolist()]
            settings.std = settings.std or [round(value, 4) or 1.0 for value in std.tolist()]
        for key, values in (("mean", settings.mean), ("std", settings.std)):
            if len(values) not in (1, settings.channels):
                raise InputError(f"has {len(values)} values, but the images have {settings.channels} channels.", (key,))
            if max(values) > 2:
                raise InputError("is for pixels in 0..1. Divide these values by 255.", (key,))
            setattr(settings, key, values * (settings.channels // len(values)))
        mean, std = torch.tensor([settings.mean, settings.std], device=self.device)[..., None, None]
        self._gain, self._offset = 1 / (255 * std), -mean / std

    def _conform(self, images: Tensor) -> Tensor:
        assert self.settings.channels and self.settings.size
        images = conform(images, self.settings.channels, self.settings.size, self.settings.interpolation or "bilinear")
        return images.flip(1) if self.settings.channel_order == "bgr" else images

    def picture_metadata(self) -> dict[str, Any]:
        """Return the settings that preprocess a picture file in the same way as this data's images.

        Images that came as tensors of another size are stretched, never cropped.
        """
        usual = {"center_crop": 1, "crop_mode": "center", "interpolation": "bilinear"}
        known = usual | self.settings.model_dump(include=set(PREPROCESSING) - {"channels"}, exclude_none=True)
        if self.has_channels_last:
            known["layout"] = "nhwc"
        return (
            known | {"center_crop": 1, "crop_mode": "squash", "resizing": "direct"} if self._resizes_tensors else known
        )

    def moments(self, columns_of: Callable[[Inputs, Any], Tensor]) -> Tensor:
        """Return the mean and standard deviation of each column, over a sample of the training examples.

        A constant column gets a standard deviation of 1.
        """
        order = torch.randperm(len(self.splits["train"]), generator=seeded("statistics"))[:_ROWS_FOR_STATISTICS]
        batches = self.load("train", ((piece, None) for piece in order.split(256)), 0)
        std, mean = torch.std_mean(torch.cat([columns_of(*batch) for batch in batches]).float(), 0, correction=0)
        return torch.stack([mean, std.where(std > 0, 1)])

    def repeats_exactly(self) -> bool:
        """Tell whether each training example gives the same input in every epoch."""
        return self.splits["train"].source.repeats_exactly and not self.augments

    def load(self, split: str, requests: Iterable[tuple[Any, int | None]], seed: int) -> Iterator[tuple[Inputs, Any]]:
        """Yield (inputs, targets) on the device for each request. The arguments are those of `pending`."""
        return (batch.ready(self.device)[:2] for batch in self.pending(split, requests, seed))

    def pending(self, split: str, requests: Iterable[tuple[Any, int | None]], seed: int) -> Iterator[PendingBatch]:
        """Yield a batch for each request of (positions in the split, epoch). An epoch of None means no augmentation."""
        chosen, has_graphs = self.splits[split], devices.has_graphs(self.device)
        ahead, behind = tee((np.asarray(positions), epoch) for positions, epoch in requests)
        numbers, drawn_for, draws = chosen.numbers.numpy(), None, np.empty(0)
        numbered = (
            Request(numbers[at], derive_seed(seed, epoch), has_graphs and epoch is not None) for at, epoch in ahead
        )
        for batch, (positions, epoch) in zip(chosen.source.fetch(numbered, self.device), behind, strict=False):
            if not self.augments or epoch is None:
                yield batch.then(self._preprocess)
                continue
            if self.settings.mix_words:
                yield batch.then(
                    self._mix_words, **self._word_mixer.draw(len(positions), seed, epoch, int(positions[0]))
                )
                continue
            # Random numbers are drawn per example, so that workers and gradient accumulation don't change them.
            if epoch != drawn_for:
                drawn_for, draws = epoch, torch.rand(len(chosen), 3, generator=seeded(seed, "augment", epoch)).numpy()
            yield batch.then(self._preprocess, draws=draws[positions])

    def _mix_words(self, numbers: Numbers, batch: Batch) -> Batch:
        assert isinstance(batch.inputs, Mapping)
        return Batch(self.for_model(self._word_mixer.apply(numbers, batch.inputs)), batch.targets)

    def for_model(self, inputs: Inputs) -> Inputs:
        """Return prepared pictures or tokens in the form that an ONNX file takes them. Other models take any."""
        if self.signature and self.is_pixels:
            return ports.as_pictures(inputs, self.signature)
        if self.signature and self.tokenizer is not None:
            return ports.as_tokens(inputs, self.signature, self.tokenizer.pad_token_id)
        return inputs

    def normalized(self, images: Tensor) -> Tensor:
        """Return uint8 images as the model gets them."""
        return self.for_model(self._scaled(self._conform(images.to(self.device))))  # type: ignore[no-any-return]

    def _scaled(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self._offset, pixels.float(), self._gain)

    def _preprocess(self, numbers: Numbers, batch: Batch) -> Batch:
        if not self.is_pixels:
            targets = batch.targets
            if self.signature and getattr(self._collection.splits["train"], "has_token_targets", False):
                targets = ports.as_token_targets(targets, self.signature)
            return Batch(self.for_model(as_float32(batch.inputs)), targets)
        inputs, targets = self._conform(batch.inputs), batch.targets
        if "draws" in numbers:
            how = numbers["draws"], self.settings.crop or 0, bool(self.settings.flip)
            inputs = crop_and_flip(inputs, *how)
            if self.has_masks:  # Adding 1 in uint8 makes the padding's zeros end up as 255, which is unlabelled.
                targets = crop_and_flip(targets.to(torch.uint8)[:, None] + 1, *how)[:, 0] - 1
        if self._collection.has_picture_targets:
            targets = self._scaled(targets)
        return Batch(self.for_model(self._scaled(inputs)), targets)


def _collection(settings: DataSettings, kind: str | None, model: Declared) -> Collection:
    if settings.name == "table":
        return columns.table_data(settings, kind, model)
    if settings.name == "arrays":
        return arrays.array_data(settings, model.signature)
    if settings.name == "folder" and kind == "transcript":
        return speech.audio_folder(settings)
    if settings.name == "folder":
        settings.refuse("for a folder of images", "tokenizer")
        if (folder := Path(str(settings.path))).is_dir() and _has_only_recordings(folder):
            raise InputError(speech.ONLY_FOR_TRANSCRIPTS, ("path",))
    if settings.name == "folder" and kind == "boxes":
        return detection.detection_data(settings, model)
    if settings.name == "folder" and kind == "mask":
        return masks.masked_folder(settings, model.labels)
    if settings.name == "folder" and kind == "image":
        return picture_pairs.picture_folder(settings)
    if settings.name == "folder":
        return folders.image_folder(settings, model.labels, kind == "class")
    return _LOADERS.get(str(settings.name), custom.factory_data)(settings)


def _has_only_recordings(folder: Path) -> bool:
    """Tell whether the folder has audio and no images. If the first media file is an image, the search ends there."""
    media = (path for path in folder.rglob("*") if is_audio(path) or is_image(path))
    return is_audio(next(media, folder)) and not images_below(folder)


def _prepare_generation(collection: Collection, settings: DataSettings, config: Mapping[str, Any]) -> None:
    if not config.get("is_encoder_decoder"):
        collection.metadata["end_tokens"] = end_tokens(config)
    elif collection.tokenizer or collection.audio_reader:
        rules = collection.context.decoding = Decoding.of(config, settings.language)
        collection.context.generates_from_text = not collection.audio_reader
        if unapplied := unapplied_settings(config):
            log.warning(
                f"The model's generation config sets {', '.join(unapplied)}. The files are judged by plain greedy "
                "decoding, which the usage code does too. Optimum and transformers.js still apply it."
            )
        collection.splits = {name: TeacherForced(source, rules) for name, source in collection.splits.items()}


def _labels(collection: Collection, settings: DataSettings) -> list[str] | None:
    found, given = collection.labels, settings.classes
    if isinstance(given, int):
        given = [*(found or [])[:given], *map(str, range(len(found or []), given))]
    if given and found and len(given) < len(found):
        raise InputError(f"the data has {len(found)} classes, not {len(given)}.", ("classes",))
    return given or found


def conform(images: Tensor, channels: int, size: list[int], interpolation: str) -> Tensor:
    """Resize the images and convert them to this number of channels. Their values stay in 0..255."""
    if list(images.shape[2:]) != size:
        images = resize_tensors(images.float(), size, interpolation).clamp_(0, 255)
    if images.shape[1] == 3 and channels == 1:
        luma = torch.tensor([0.299, 0.587, 0.114], device=images.device).view(3, 1, 1)
        return (images * luma).sum(1, keepdim=True)
    return images.expand(-1, channels, -1, -1)


def crop_and_flip(images: Tensor, draws: Tensor, padding: int, flip: bool) -> Tensor:
    """Apply a random crop of the zero-padded image and a random horizontal flip.

    `draws` has three uniform random numbers for each image: two for the offsets, and one for the flip.
    """
    count, _, height, width = images.shape
    if padding:
        top, left = (draws[:, :2] * (2 * padding + 1)).long().unbind(1)
        windows = F.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
        images = windows[torch.arange(count, device=images.device), :, top, left]
    return torch.where(draws[:, 2].view(-1, 1, 1, 1) < 0.5, images.flip(3), images) if flip else images
