"""Recordings as a data set: decoded by libsndfile, resampled by soxr, and prepared by the model's feature extractor."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compress.config.data import DataSettings
from compress.config.hub import from_hub
from compress.core.devices import send
from compress.core.plans import PendingBatch
from compress.core.progress import progress
from compress.core.samples import Batch
from compress.data.layout import files_below, is_audio, split_folders
from compress.data.sources import Collection, Request
from compress.data.text import load_tokenizer
from compress.errors import InputError, import_extra, under

log = logging.getLogger(__name__)
ONLY_FOR_TRANSCRIPTS = "recordings are data for a trained model that transcribes them, such as Whisper or wav2vec2."
_LONGEST_SECONDS = 30
"""Recordings are cut to this length if the model has no window of its own. It equals Whisper's window. A limit is
needed because the cost of attention grows with the square of the length."""
_SHORTEST_SECONDS = 0.1
_FRAMES_A_SECOND = 50
_BATCH_SIZE = 4


class AudioReader:
    """Turns audio files into a model's inputs."""

    def __init__(self, name: str | None) -> None:
        with under("tokenizer"):
            if name is None:
                raise InputError("recordings need a feature extractor. Name the model's hub id or folder here.")
            self.extractor = from_hub("AutoFeatureExtractor", name)
        self.rate, self.has_window = self.extractor.sampling_rate, hasattr(self.extractor, "chunk_length")
        self.seconds = self.extractor.chunk_length if self.has_window else _LONGEST_SECONDS

    def samples(self, path: Path) -> np.ndarray:
        """Return a recording in mono at the model's sampling rate, cut to `seconds`."""
        soundfile, soxr = import_extra("soundfile", "audio"), import_extra("soxr", "audio")
        try:
            with soundfile.SoundFile(path) as file:
                channels, rate = file.read(self.seconds * file.samplerate, "float32", always_2d=True), file.samplerate
        except soundfile.LibsndfileError as error:
            problem = f"{path} cannot be read as audio: {error.error_string.rstrip('.')}."
            raise InputError(f"{problem} Convert it to WAV, FLAC, MP3 or Ogg, or remove it.") from None
        if len(channels) < _SHORTEST_SECONDS * rate or not np.isfinite(channels).all():
            raise InputError(f"{path} is shorter than {_SHORTEST_SECONDS} s, or its samples are damaged. Remove it.")
        samples: np.ndarray = soxr.resample(channels.mean(1), rate, self.rate)
        return samples[: self.seconds * self.rate]

    def prepared(self, clips: Sequence[np.ndarray]) -> dict[str, Tensor]:
        """Run the feature extractor on the clips, and return a padded batch."""
        padding = {} if self.has_window else {"padding": True}
        return dict(self.extractor(list(clips), sampling_rate=self.rate, return_tensors="pt", **padding))


@dataclass
class Recordings:
    """A source that decodes audio files and extracts their features each time that a batch is fetched."""

    paths: list[Path]
    audio_reader: AudioReader
    lengths: Tensor
    """Each clip's length in frames of 20 ms."""
    names: list[str]
    records: list[str] | None
    """The true transcripts."""
    repeats_exactly: bool = True

    def __len__(self) -> int:
        return len(self.paths)

    def fetch(self, requests: Iterable[Request], device: torch.device) -> Iterator[PendingBatch]:
        for request in requests:
            inputs = self.audio_reader.prepared(
                [self.audio_reader.samples(self.paths[number]) for number in request.numbers]
            )
            targets = torch.zeros(len(request.numbers), dtype=torch.long, device=device)
            yield PendingBatch.of(Batch({name: send(each, device) for name, each in inputs.items()}, targets))


def audio_folder(settings: DataSettings) -> Collection:
    root, folders = Path(str(settings.path)), split_folders(settings)
    files = {split: files_below(folder) for split, folder in folders.items()}
    paths = {split: list(filter(is_audio, found)) for split, found in files.items()}
    if empty := [folders[split] for split, found in paths.items() if not found]:
        raise InputError(f"{empty[0]} has no recordings. Name a folder of WAV, FLAC, MP3 or Ogg files.", ("path",))
    collection = Collection({}, labelled=False, files=[path.relative_to(root).as_posix() for path in paths["train"]])
    collection.passed_over = [path.name for found in files.values() for path in found if not is_audio(path)]
    add_recordings(collection, paths, None, settings)
    return collection


def add_recordings(
    collection: Collection,
    paths: Mapping[str, list[Path]],
    transcripts: Mapping[str, list[str]] | None,
    settings: DataSettings,
) -> None:
    """Give the collection its splits. Every file is decoded once here, so that a damaged one shows at once."""
    settings.refuse("for recordings", "max_length", "pairs", "pooling", "prompt", "mix_words")
    audio_reader = collection.audio_reader = AudioReader(settings.tokenizer)
    collection.context.tokenizer = load_tokenizer(settings.tokenizer)
    collection.defaults["batch_size"] = _BATCH_SIZE
    collection.metadata |= {"sampling_rate": audio_reader.rate, "max_seconds": audio_reader.seconds}
    for split, files in paths.items():
        seconds = torch.tensor(
            [len(audio_reader.samples(path)) / audio_reader.rate for path in progress(files, "Listening")]
        )
        if cut := [path for path, each in zip(files, seconds, strict=True) if _is_cut(path, float(each), audio_reader)]:
            missed = (
                " Their transcripts are not cut, so the later words count as errors for both models."
                if transcripts
                else ""
            )
            log.warning(
                f"{len(cut):,} of {len(files):,} recordings are cut to their first {audio_reader.seconds} s, such as "
                f"{cut[0].name}.{missed}"
            )
        lengths, names = (seconds * _FRAMES_A_SECOND).ceil().long(), [path.name for path in files]
        collection.splits[split] = Recordings(
            files, audio_reader, lengths, names, transcripts[split] if transcripts else None
        )


def _is_cut(path: Path, seconds: float, audio_reader: AudioReader) -> bool:
    return (
        seconds >= audio_reader.seconds - 0.01
        and import_extra("soundfile", "audio").info(path).duration > audio_reader.seconds
    )


def typical_recording(source: Any, numbers: Tensor) -> Path:
    """Return the file of median length among these, which is the first of a task's example."""
    path: Path = source.paths[numbers[source.lengths[numbers].argsort(stable=True)[len(numbers) // 2]]]
    return path
