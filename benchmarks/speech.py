"""whisper-tiny from `optimize` beside faster-whisper's int8, on the transcribed clips, greedy and on one thread."""

import argparse
import csv
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from benchmarks.common import WORK
from benchmarks.optimize import optimized
from benchmarks.pretrained import shared
from compress.answers.word_errors import word_errors, words_of
from compress.core.bundle import bundle_bytes
from compress.data.speech import AudioReader
from compress.exporting.cached_files import open_file
from compress.generation.decoding import Decoding
from compress.generation.teacher_forcing import generated_tokens
from compress.reporting.tables import table

MODEL, FOLDER = "openai/whisper-tiny", WORK / "speech"
Transcriber = Callable[[np.ndarray], str]


def with_our_files(path: Path) -> Transcriber:
    file, audio_reader, tokenizer = (
        open_file(path, threads=1),
        AudioReader(MODEL),
        AutoProcessor.from_pretrained(MODEL).tokenizer,
    )
    rules = Decoding(**file.metadata("decoding"))
    rules.prompt[1] = tokenizer.convert_tokens_to_ids("<|en|>")  # The peer is told the language too.

    def transcribe(samples: np.ndarray) -> str:
        return tokenizer.decode(
            generated_tokens(file, audio_reader.prepared([samples]), rules), skip_special_tokens=True
        )

    return transcribe


def with_faster_whisper(folder: Path) -> Transcriber:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    if not folder.exists():
        for kind in (AutoModelForSpeechSeq2Seq, AutoProcessor):
            kind.from_pretrained(MODEL).save_pretrained(FOLDER / "original")
        TransformersConverter(str(FOLDER / "original"), copy_files=["tokenizer.json"]).convert(
            str(folder), quantization="int8"
        )
    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=1)
    greedy = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda samples: " ".join(segment.text for segment in model.transcribe(samples, **greedy)[0])


def rows(seconds: int) -> list[list[object]]:
    if not ((run := FOLDER / "run") / "report.json").exists():
        optimized([MODEL, shared("speech") / "unlabelled"], seconds, run)
    contenders = {
        name: with_our_files(run / f"{file}.onnx") for name, file in (("float", "baseline"), ("ours", "model"))
    }
    contenders["faster-whisper"] = with_faster_whisper(FOLDER / "peer")
    sizes = [
        bundle_bytes(run / "baseline.onnx"),
        bundle_bytes(run / "model.onnx"),
        bundle_bytes(FOLDER / "peer/model.bin"),
    ]
    audio_reader, totals, words, heard = AudioReader(MODEL), {name: np.zeros(2) for name in contenders}, 0, 0.0
    with (shared("speech") / "transcripts.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            samples, truth = audio_reader.samples(shared("speech") / row["file"]), words_of(row["text"])
            words, heard = words + len(truth), heard + len(samples) / audio_reader.rate
            for name, transcribe in contenders.items():
                start, text = time.perf_counter(), transcribe(samples)
                totals[name] += [time.perf_counter() - start, word_errors(truth, words_of(text))]
    return [
        [name, size / 1e6, 100 * errors / words, heard / took, totals["faster-whisper"][0] / took]
        for (name, (took, errors)), size in zip(totals.items(), sizes, strict=True)
    ]


if __name__ == "__main__":
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    torch.set_num_threads(1)  # The feature extractor runs in torch.
    header = ["", "MB", "word error rate", "seconds of audio a second", "÷ faster-whisper's"]
    print(table(header, rows(parser.parse_args().seconds)))
