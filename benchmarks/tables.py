"""How the CPU time and the memory of loading a table grow with its columns, its rows and the length of its texts."""

import csv
import logging
import multiprocessing
import random
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from compress.config.data import DataSettings
from compress.data.dataset import Data
from compress.reporting.tables import table
from compress.training.profiling import peak_resident_bytes


def write_numbers(path: Path, rows: int, columns: int) -> None:
    """Every value is like 12.345, which may have a decimal point or a thousands separator."""
    draw = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*(f"x{column}" for column in range(columns)), "label"])
        writer.writerows([*(f"{draw.uniform(1, 99):.3f}" for _ in range(columns)), row % 2] for row in range(rows))


def write_texts(path: Path, rows: int, length: int, words: list[str]) -> None:
    draw = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        writer.writerows([" ".join(draw.choices(words, k=length)), row % 2] for row in range(rows))


def load(path: Path, tokenizer: str | None) -> tuple[float, float]:
    """Return the CPU seconds that loading takes, and the peak megabytes of the process."""
    logging.disable(logging.WARNING)
    settings = DataSettings.parse({"name": "table", "path": str(path), "target": "label", "tokenizer": tokenizer})
    if tokenizer:
        transformers.AutoTokenizer.from_pretrained(tokenizer)  # so that its imports are not timed
    started = time.process_time()
    Data(settings, torch.device("cpu"))
    return time.process_time() - started, peak_resident_bytes() / 2**20


def measure(name: str, path: Path, tokenizer: str | None = None) -> list[object]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return [name, path.stat().st_size / 1e6, *process.submit(load, path, tokenizer).result()]


def main() -> None:
    draw, results = random.Random(0), []
    words = sorted({"".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8))) for _ in range(5000)})
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    with tempfile.TemporaryDirectory() as folder:
        path, tokenizer = Path(folder) / "table.csv", str(Path(folder) / "tokenizer")
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tokenizer)
        for rows, columns in ((1000, 40), (1000, 400), (10_000, 40)):
            write_numbers(path, rows, columns)
            results.append(measure(f"{rows:,} rows of {columns} numbers", path))
        for rows, length in ((1000, 3500), (1000, 35_000), (10_000, 3500)):
            write_texts(path, rows, length, words)
            results.append(measure(f"{rows:,} texts of {length:,} words", path, tokenizer))
    print(table(["table", "MB", "CPU seconds", "peak MB"], results))


if __name__ == "__main__":
    main()
