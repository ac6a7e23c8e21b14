"""SmolLM2-135M from `optimize` beside its peers: the KL divergence from float, the size, and tokens a second.

The peers from llama.cpp need LLAMA_CPP to name a clone of it that has been built in build/.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import WORK
from benchmarks.optimize import optimized
from benchmarks.pretrained import shared
from compress.core.bundle import bundle_bytes
from compress.exporting.runtime import open_session
from compress.reporting.tables import table

MODEL, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", WORK / "decoders"
_WINDOW, _WINDOWS, _PROMPT, _STEPS, _TURNS = 256, 16, 128, 16, 21
"""Turns are short and many, since a shared machine's speed changes within seconds."""
_GIVEN_SHARE = 0.9
"""The contenders get this much of the WikiText file, and the rest is held out."""
Logits = Callable[[Tensor], Tensor]


def texts() -> dict[str, str]:
    wiki = (shared("wikitext") / "valid.txt").read_text(encoding="utf-8")
    articles = json.loads((shared("squad") / "dev.json").read_bytes())["data"]
    prose = "\n\n".join(paragraph["context"] for article in articles for paragraph in article["paragraphs"])
    cut = wiki.index("\n", int(_GIVEN_SHARE * len(wiki)))
    return {"given": wiki[:cut], "WikiText": wiki[cut:], "other prose": prose}


def windows(text: str) -> Tensor:
    """Return windows that are spread evenly over the text."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    every = tokens.unfold(0, _WINDOW, _WINDOW)
    return every[torch.linspace(0, len(every) - 1, _WINDOWS).long()]


def first_feed(session: object, tokens: np.ndarray) -> dict[str, np.ndarray]:
    known = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": np.arange(tokens.size)[None]}
    ports = session.get_inputs()
    return {port.name: known.get(port.name, np.zeros((1, 3, 0, 64), np.float32)) for port in ports}


def onnx_logits(path: Path) -> Logits:
    session = open_session(path, 0)
    return lambda tokens: torch.from_numpy(session.run(["logits"], first_feed(session, tokens.numpy()))[0])


def gguf_logits(path: Path) -> Logits:
    """transformers dequantizes the file, which spares it the rounding of its activations."""
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return lambda tokens: model(tokens).logits


@torch.no_grad()
def quality(contenders: dict[str, Logits]) -> dict[str, list[float]]:
    """Return each contender's KL divergence on both held-out texts, and then its rise in WikiText's perplexity."""
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    sums = {name: np.zeros(3) for name in contenders}
    for column, text in enumerate(list(texts().values())[1:]):
        for tokens in windows(text).split(1):
            wanted = original(tokens).logits[0].log_softmax(1)
            for name, logits in contenders.items():
                ratios = wanted - logits(tokens)[0].log_softmax(1)
                sums[name][column] += float((wanted.exp() * ratios).sum(1).mean()) / _WINDOWS
                sums[name][2] += float(ratios[:-1].gather(1, tokens.t()[1:]).mean()) / _WINDOWS * (column == 0)
    return {name: [*each[:2], 100 * np.expm1(each[2])] for name, each in sums.items()}


def in_genai(folder: Path, threads: int, prompt: np.ndarray) -> Callable[[], tuple[float, float]]:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def timed() -> tuple[float, float]:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=_PROMPT + _STEPS + 2, min_length=_PROMPT + _STEPS + 1, do_sample=False)
        generator, start = genai.Generator(model, settings), time.perf_counter()
        generator.append_tokens(prompt)
        generator.generate_next_token()
        middle = time.perf_counter()
        for _ in range(_STEPS):
            generator.generate_next_token()
        return middle - start, time.perf_counter() - middle

    return timed


def in_plain_loop(path: Path, threads: int, prompt: np.ndarray) -> Callable[[], tuple[float, float]]:
    session = open_session(path, threads)
    past = [port.name for port in session.get_inputs() if port.name.startswith("past")]
    present = [name.replace("past_key_values", "present") for name in past]

    def timed() -> tuple[float, float]:
        feed, stamps = first_feed(session, prompt), [time.perf_counter()]
        for length in range(_PROMPT, _PROMPT + _STEPS + 1):
            logits, *cache = session.run(["logits", *present], feed)
            new = {"input_ids": logits[:, -1:].argmax(2), "attention_mask": np.ones((1, length + 1), np.int64)}
            new |= dict(zip(past, cache, strict=True), position_ids=np.array([[length]]))
            feed = {name: new[name] for name in feed}
            stamps.append(time.perf_counter())
        return stamps[1] - stamps[0], stamps[-1] - stamps[1]

    return timed


def rates(runs: dict[str, Callable[[], tuple[float, float]]]) -> dict[str, str]:
    """Return the tokens a second of decoding and of the prompt, each with its ratio to the first contender's.

    Both are medians over turns.
    """
    turns, first = [{name: run() for name, run in runs.items()} for _ in range(_TURNS)], next(iter(runs))

    def described(name: str, part: int, tokens: int) -> str:
        ratio = statistics.median(turn[first][part] / turn[name][part] for turn in turns)
        return f"{tokens / statistics.median(turn[name][part] for turn in turns):.0f} ({ratio:.2f})"

    return {name: f"{described(name, 1, _STEPS)}, {described(name, 0, _PROMPT)}" for name in runs}


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def gguf_files(clone: Path, given: Path) -> dict[str, Path]:
    tools, half, importance = clone / "build" / "bin", FOLDER / "half.gguf", FOLDER / "importance.gguf"
    if not importance.exists():
        for kind in (AutoModelForCausalLM, AutoTokenizer):
            kind.from_pretrained(MODEL).save_pretrained(FOLDER / "original")
        run(sys.executable, clone / "convert_hf_to_gguf.py", FOLDER / "original", "--outfile", half, "--outtype", "f16")
        run(tools / "llama-imatrix", "-m", half, "-f", given, "--chunks", 32, "-o", importance)
    files = {kind: FOLDER / f"{kind}.gguf" for kind in ("Q4_0", "IQ4_NL")}
    for kind, file in files.items():
        if not file.exists():
            run(tools / "llama-quantize", "--imatrix", importance, half, file, kind)
    return {f"llama.cpp {kind}": file for kind, file in files.items()}


def gguf_rates(clone: Path, file: Path, threads: int) -> str:
    command = [clone / "build/bin/llama-bench", "-m", file, "-t", threads, "-o", "json", "-r", 7]
    parts = (["-p", 0, "-n", _STEPS, "-d", _PROMPT], ["-p", _PROMPT, "-n", 0])
    return ", ".join(f"{json.loads(run(*command, *part))[0]['avg_ts']:.0f}" for part in parts)


def rows(chosen: list[str]) -> list[list[object]]:
    (given := FOLDER / "given.txt").write_text(texts()["given"], encoding="utf-8")
    searches = {"budget": (["--max-bytes", 92_000_000], 900), "fastest": ([], 300)}
    files, folders = {"genai builder": FOLDER / "builder/model.onnx"}, {"genai builder": FOLDER / "builder"}
    if not files["genai builder"].exists():
        options = ["-m", MODEL, "-o", FOLDER / "builder", "-p", "int4", "-e", "cpu", "-c", FOLDER / "cache"]
        run(sys.executable, "-m", "onnxruntime_genai.models.builder", *options, "--extra_options", "hf_token=false")
    for name in chosen:
        if not (FOLDER / name / "report.json").exists():
            _, took, memory = optimized([MODEL, given, *searches[name][0]], searches[name][1], FOLDER / name)
            print(f"{name}: {took:.0f} s, {memory:.1f} GB")
        files |= {"float": FOLDER / name / "baseline.onnx", name: FOLDER / name / "deploy/onnx/model.onnx"}
        folders[name] = FOLDER / name / "deploy"
    clone = Path(os.environ.get("LLAMA_CPP", ""))
    peers = gguf_files(clone, given) if clone.name else {}
    figures = quality(
        {name: onnx_logits(path) for name, path in files.items()} | {n: gguf_logits(p) for n, p in peers.items()}
    )
    prompt, speeds = windows(texts()["WikiText"])[:1, :_PROMPT].numpy(), []
    for threads in (1, 2):
        speeds.append(rates({name: in_plain_loop(path, threads, prompt) for name, path in files.items()}))
        own_runtime = rates({name: in_genai(folder, threads, prompt) for name, folder in folders.items()})
        speeds.append(own_runtime | {name: gguf_rates(clone, file, threads) for name, file in peers.items()})
    sizes = {name: bundle_bytes(path) for name, path in (files | peers).items()}
    sizes["genai builder"] += (FOLDER / "builder/model.onnx.data").stat().st_size
    return [[name, size / 1e6, *figures[name], *(each.get(name) for each in speeds)] for name, size in sizes.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searches", nargs="*", default=["budget", "fastest"])
    FOLDER.mkdir(parents=True, exist_ok=True)
    header = ["", "MB", "KL, WikiText", "KL, other prose", "perplexity (%)"]
    header += [
        f"{runtime}, {threads}" for threads in ("1 thread", "2") for runtime in ("plain loop", "genai or llama.cpp")
    ]
    print(table(header, rows(parser.parse_args().searches)))
