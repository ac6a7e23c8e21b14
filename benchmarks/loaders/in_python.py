"""Load each deploy/ folder with sentence-transformers or Optimum, and compare its answers with the original's.

This runs in the loaders' own environment, which has transformers 4 and no nncompress. The inputs are none that the
runs have seen. It leaves the originals' answers in expected.json, for the check in Node.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import transformers
from optimum import onnxruntime as optimum
from sentence_transformers import SentenceTransformer

ROOT, SHARED = Path(sys.argv[1]), Path(os.environ["NNCOMPRESS_SHARED"])
ORIGINALS = json.loads((ROOT / "originals.json").read_bytes())
_SLACK = 0.2
"""The share of changed answers may exceed the report's by this much, since both rest on few examples."""


def report_of(name: str) -> Any:
    return json.loads((ROOT / name / "report.json").read_bytes())


def require_our_file(model: Any, name: str) -> None:
    """A loader that finds no file exports the float model afresh, with only a warning."""
    if Path(model.path).resolve() != (ROOT / name / "deploy/onnx/model.onnx").resolve():
        sys.exit(f"{name}: the loader has not taken our file, but {model.path}")


def check_encoder(name: str, texts: list[str]) -> tuple[bool, Any]:
    ours = SentenceTransformer(str(ROOT / name / "deploy"), backend="onnx")
    require_our_file(ours[0].auto_model, name)
    found, wanted = ours.encode(texts), SentenceTransformer(ORIGINALS[name]).encode(texts)
    cosine, reported = float((found * wanted).sum(1).mean()), report_of(name)["compressed"]["cosine"]
    print(f"{name}, sentence-transformers: cosine {cosine:.4f}, and {reported:.4f} in the report")
    is_normalized = np.allclose(np.linalg.norm(found, axis=1), 1, atol=1e-4)
    return is_normalized and 1 - cosine <= 2 * (1 - reported), wanted.tolist()


def check_pipeline(name: str, task: str, loader: Any, inputs: list[Any], **options: Any) -> tuple[bool, Any]:
    folder = str(ROOT / name / "deploy")
    require_our_file(model := loader.from_pretrained(folder), name)
    preparing = {"image_processor" if task == "image-classification" else "tokenizer": folder}
    pipelines = (
        optimum.pipeline(task, model, **preparing, **options),
        transformers.pipeline(task, ORIGINALS[name], **options),
    )
    found, wanted = ([answer_in(pipeline(each), task) for each in inputs] for pipeline in pipelines)
    changed, report = (
        float(np.mean([ours != theirs for ours, theirs in zip(found, wanted, strict=True)])),
        report_of(name),
    )
    reported = report["changed"]["count"] / report["examples"]
    print(f"{name}, Optimum: {changed:.0%} of {len(inputs)} answers change, and {reported:.0%} in the report")
    return changed <= reported + _SLACK, wanted


def check_generator(name: str, loader: Any, inputs: Any, wanted: str) -> tuple[bool, Any]:
    """The loader must find our files, and generate a text that has the wanted words."""
    folder = str(ROOT / name / "deploy")
    model, tokenizer = (
        loader.from_pretrained(folder, subfolder="onnx"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    if head_size := getattr(model.config, "d_kv", None):  # Optimum assumes hidden size / heads, which Flan-T5 breaks.
        model.decoder.embed_size_per_head = head_size
    if isinstance(inputs, str):
        inputs = tokenizer(inputs, return_tensors="pt", return_token_type_ids=False)
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=24, do_sample=False)[0], skip_special_tokens=True)
    print(f"{name}, Optimum: {text!r}")
    return wanted in text.lower(), wanted


def heard() -> Any:
    """Return Whisper's features of a clip, and leave its samples for the check in Node."""
    samples = soundfile.read(SHARED / "speech/clips/1688-142285-0002.flac", dtype="float32")[0]
    samples.tofile(ROOT / "speech.f32")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(ROOT / "speech/deploy")
    return extractor(samples, sampling_rate=16_000, return_tensors="pt")


def answer_in(result: Any, task: str) -> Any:
    if task == "token-classification":
        return [(entity["entity_group"], entity["word"]) for entity in result]
    return result["answer"] if task == "question-answering" else result[0]["label"]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    texts = [row.split("\t")[1] for row in (SHARED / "sst2/dev.tsv").read_text(encoding="utf-8").splitlines()[-60:]]
    paragraphs = [
        each for part in json.loads((SHARED / "squad/dev.json").read_bytes())["data"] for each in part["paragraphs"]
    ]
    questions = [{"question": each["qas"][0]["question"], "context": each["context"]} for each in paragraphs[-30:]]
    photographs = [str(path) for path in sorted((SHARED / "coco").rglob("*.jpg"))[:20]]
    results = {
        "encoder": check_encoder("encoder", texts),
        "pruned-encoder": check_encoder("pruned-encoder", texts),
        "classifier": check_pipeline(
            "classifier", "text-classification", optimum.ORTModelForSequenceClassification, texts
        ),
        "tagger": check_pipeline(
            "tagger",
            "token-classification",
            optimum.ORTModelForTokenClassification,
            [each["question"] for each in questions],
            aggregation_strategy="first",
        ),
        "qa": check_pipeline("qa", "question-answering", optimum.ORTModelForQuestionAnswering, questions),
        "images": check_pipeline("images", "image-classification", optimum.ORTModelForImageClassification, photographs),
        "decoder": check_generator("decoder", optimum.ORTModelForCausalLM, "The capital of France is", "paris"),
        "speech": check_generator("speech", optimum.ORTModelForSpeechSeq2Seq, heard(), "thought me so silly"),
        "text-to-text": check_generator(
            "text-to-text", optimum.ORTModelForSeq2SeqLM, "Translate to German: The house is old.", "haus"
        ),
    }
    (ROOT / "expected.json").write_text(
        json.dumps({"texts": texts} | {name: each[1] for name, each in results.items()})
    )
    if failed := [name for name, (is_close, _) in results.items() if not is_close]:
        sys.exit(f"These are further from their originals than their reports say: {', '.join(failed)}")
