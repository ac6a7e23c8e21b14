"""`optimize` from a model's ONNX file beside `optimize` from its PyTorch weights, with the same data and time."""

import argparse
from pathlib import Path

import onnx
import timm
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.common import WORK
from benchmarks.onnx_files import settings
from benchmarks.optimize import CASES, optimized
from compress.exporting.latency import latencies_ms
from compress.pipeline.experiment import Experiment
from compress.pipeline.folder import read_report
from compress.pipeline.latency import latency_inputs
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import table


def distilbert(name: str, path: Path) -> list[str]:
    """Export as Optimum does: with torch's older exporter, and with the tokenizer and the config beside the file."""
    model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager").eval()
    tokenizer, names = AutoTokenizer.from_pretrained(name), ["input_ids", "attention_mask"]
    tokens = tokenizer(["A short one.", "And one that is a little longer."], padding=True, return_tensors="pt")
    axes = {each: {0: "batch_size", 1: "sequence_length"} for each in names} | {"logits": {0: "batch_size"}}
    keys = {"input_names": names, "output_names": ["logits"], "dynamic_axes": axes, "opset_version": 14}
    torch.onnx.export(model, tuple(tokens[each] for each in names), path, dynamo=False, **keys)
    tokenizer.save_pretrained(path.parent)
    model.config.save_pretrained(path.parent)
    return []


def resnet18(name: str, path: Path) -> list[str]:
    model = timm.create_model(name, pretrained=True).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, opset_version=13)
    scaling = ["data.mean=[0.485,0.456,0.406]", "data.std=[0.229,0.224,0.225]", "answer.kind=class"]
    return settings(*scaling, "data.center_crop=0.95", "data.interpolation=bicubic", "data.resizing=torchvision")


def without_unread_inputs(folder: Path) -> bytes:
    """A file from PyTorch takes all that the tokenizer gives, so the two files could not be fed alike."""
    model = onnx.load(folder / "model.onnx")
    read = {name for node in model.graph.node for name in node.input}
    for unread in [each for each in model.graph.input if each.name not in read]:
        model.graph.input.remove(unread)
    return model.SerializeToString()


def row(case: str, seconds: int) -> list[object]:
    (name, data), folders = CASES[case][0](), [WORK / f"parity-{case}-{source}" for source in ("torch", "onnx")]
    (path := WORK / f"parity-{case}" / "model.onnx").parent.mkdir(parents=True, exist_ok=True)
    options = {"distilbert": distilbert, "resnet18": resnet18}[case](str(name).partition("/")[2], path)
    for arguments, folder in zip(([name, data], [path, data, *options]), folders, strict=True):
        if not (folder / "report.json").exists():
            optimized(arguments, seconds, folder)
    inputs = latency_inputs(Experiment(load_recipe(folders[1] / "recipe.yaml").recipe))
    from_torch, from_onnx = latencies_ms(list(map(without_unread_inputs, folders)), inputs, seconds=8)
    return [case, seconds, from_torch / from_onnx, *(read_report(folder)["drop"]["points"] for folder in folders)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["distilbert", "resnet18"])
    parser.add_argument("--seconds", type=int, default=300)
    args = parser.parse_args()
    header = ["", "--seconds", "speed from ONNX ÷ from PyTorch", "drop from PyTorch", "from ONNX"]
    print(table(header, [row(case, args.seconds) for case in args.cases]))
