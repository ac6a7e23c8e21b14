"""The model card, deploy/README.md. It names no data and shows none, so that it can be published as it is."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tabulate import tabulate

from compress.data.text import PROCESSOR
from compress.deploying.genai import GENAI_CONFIG
from compress.deploying.hub_files import CONFIG
from compress.exporting.cache_ports import PAST
from compress.reporting.comparison import COMPARISON_HEADER, comparison_rows, latency_method
from compress.reporting.tables import float16_findings
from compress.reporting.verdict import headline

_PIPELINES = {
    "class": ("text-classification", "ORTModelForSequenceClassification"),
    "labels": ("text-classification", "ORTModelForSequenceClassification"),
    "score": ("text-classification", "ORTModelForSequenceClassification"),
    "tags": ("token-classification", "ORTModelForTokenClassification"),
    "span": ("question-answering", "ORTModelForQuestionAnswering"),
    "embedding": ("feature-extraction", "ORTModelForFeatureExtraction"),
}
_IMAGE_PIPELINES = {"class": ("image-classification", "ORTModelForImageClassification")}
_UNMEASURED = (
    "This file was checked against the model that it was exported from. Its accuracy and speed have not been measured."
)


def model_card(
    title: str,
    kind: str,
    files: Collection[str],
    usage: Mapping[str, Any],
    report: Mapping[str, Any] | None,
) -> str:
    """Return the model card as Markdown.

    `report` is the report of this exact file, or None if it was not measured. `files` are the names of the files beside
    it.
    """
    parts = [f"# {_as_text(title)}, in ONNX"]
    if report is None:
        parts.append(_UNMEASURED)
    else:
        rows = [list(map(_as_text, row)) for row in comparison_rows(report)]
        parts += [
            _as_text(headline(report)),
            *(f"**Warning:** {_as_text(each)}" for each in report["card"]["warnings"]),
        ]
        parts += [tabulate(rows, COMPARISON_HEADER, "pipe", disable_numparse=True), _as_text(latency_method(report))]
        parts += map(_as_text, [*float16_findings(report), *report["card"]["notes"]])
    ports = [
        [side, _as_text(port["name"]), port["type"], _as_text(" × ".join(str(size or "?") for size in port["shape"]))]
        for side in ("input", "output")
        for port in usage[f"{side}s"]
    ]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", usage["code"]))])
    parts += [
        "## Using the file",
        tabulate(ports, ["", "name", "type", "shape"], "pipe", disable_numparse=True),
        f"{_as_text(usage['preprocessing'])} In this folder, this code runs the file without torch:",
        f"{fence}python\n{usage['code']}\n{fence}",
    ]
    has_cache = any(port["name"].startswith(PAST) for port in usage["inputs"])
    if loaders := _generating_loaders(files) if has_cache else _loaders(kind, files):
        parts += [
            "## Other loaders",
            "FOLDER is the path of this folder. The library must know the architecture. Optimum, which "
            "sentence-transformers also loads the file with, needs transformers 4.",
            "\n".join(loaders),
        ]
    return "\n\n".join(parts) + "\n"


def _loaders(kind: str, files: Collection[str]) -> list[str]:
    pipelines = _PIPELINES if "tokenizer.json" in files else _IMAGE_PIPELINES
    if CONFIG not in files or kind not in pipelines:
        return []
    task, loader = pipelines[kind]
    lines = [
        f'- Optimum: `{loader}.from_pretrained(FOLDER, subfolder="onnx")`, which fits the `{task}` pipeline.',
        f'- transformers.js: `await pipeline("{task}", FOLDER)`.',
    ]
    if "modules.json" in files:
        lines.insert(0, '- sentence-transformers: `SentenceTransformer(FOLDER, backend="onnx")`.')
    return lines


def _generating_loaders(files: Collection[str]) -> list[str]:
    if GENAI_CONFIG in files:
        task, loader = "text-generation", "ORTModelForCausalLM"
    elif PROCESSOR in files:
        task, loader = "automatic-speech-recognition", "ORTModelForSpeechSeq2Seq"
    else:
        task, loader = "text2text-generation", "ORTModelForSeq2SeqLM"
    lines = [
        f'- Optimum: `{loader}.from_pretrained(FOLDER, subfolder="onnx")`, which has `generate`.',
        f'- transformers.js: `await pipeline("{task}", FOLDER)`.',
    ]
    return ["- onnxruntime-genai: `onnxruntime_genai.Model(FOLDER)`.", *lines] if GENAI_CONFIG in files else lines


def _as_text(text: str) -> str:
    """Escape Markdown markup. An underscore inside a word and a bracket that forms no link need no escaping."""
    return re.sub(r"([\\`*<>|&]|\](?=[(\[])|\b_|_\b)", r"\\\1", " ".join(text.split()))
