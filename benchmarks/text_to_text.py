"""flan-t5-small's two files, in float and in int8, beside the greedy text that transformers generates."""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import compress
from benchmarks.common import WORK
from benchmarks.pretrained import shared
from compress.core.bundle import bundle_bytes
from compress.exporting.cached_files import open_file
from compress.generation.decoding import Decoding
from compress.generation.teacher_forcing import generated_tokens
from compress.reporting.tables import table

MODEL, FOLDER = "google/flan-t5-small", WORK / "text-to-text"
_CALIBRATING, _COMPARED, _NEW_TOKENS = 4, 20, 32

if __name__ == "__main__":
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    lines = (shared("sst2") / "dev.tsv").read_text(encoding="utf-8").splitlines()[1:]
    sentences = [text for text in (line.split("\t")[1] for line in lines) if len(text) < 70]
    prompts = [dict(tokenizer(f"Translate to German: {text}", return_tensors="pt")) for text in sentences]
    calibration, compared = prompts[:_CALIBRATING], prompts[_CALIBRATING : _CALIBRATING + _COMPARED]
    wanted = tokenizer.batch_decode(
        [model.generate(**each, max_new_tokens=_NEW_TOKENS)[0] for each in compared], skip_special_tokens=True
    )
    rows = []
    for name in ("float", "int8"):
        if name == "int8":
            compress.quantize(model, calibration, group_size=64, rounding="nearest", bias_correction=False)
        file = open_file(path := compress.export(model, calibration[0], FOLDER / name / "model.onnx", cache=True))
        rules = Decoding(**file.metadata("decoding") | {"max_length": 1 + _NEW_TOKENS})
        found = [tokenizer.decode(generated_tokens(file, each, rules), skip_special_tokens=True) for each in compared]
        rows.append([name, bundle_bytes(path) / 1e6, sum(map(str.__eq__, found, wanted)), found[0]])
    print(table(["", "MB", f"texts of {_COMPARED} that equal transformers'", "the first text"], rows))
