"""The time and peak memory to quantize, export and run a randomly initialized Llama of 1.1 billion weights."""

import argparse
import resource
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import compress
from benchmarks.common import WORK
from compress.core.bundle import bundle_bytes
from compress.exporting.cached_files import open_file

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32_000}


def report(step: str) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{step}: after {time.perf_counter() - started:.0f} s, at a peak of {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--bits", type=int, default=4, choices=(4, 8, 32), help="8 has no groups, and 32 is float")
    parser.add_argument("--no-cache", action="store_true")
    args, started = parser.parse_args(), time.perf_counter()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES), dtype=getattr(torch, args.dtype)).eval()
    windows, path = torch.randint(32_000, (4, 256)), WORK / "large-decoder" / "model.onnx"
    report("built")
    if args.bits < 32:
        compress.quantize(model, windows.split(1), **({"weight_bits": 4, "group_size": 64} if args.bits == 4 else {}))
        report("quantized")
    compress.export(model, windows[:1, :16], path, cache=not args.no_cache)
    report(f"exported {bundle_bytes(path) / 1e6:.0f} MB")
    report(f"ran, for logits of {list(open_file(path).outputs(windows[:1, :32])[0].shape)}")
