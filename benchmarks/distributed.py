"""Gradient compression: the cost of DGC's local update, throughput over a slow link, and accuracy."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path

import torch

from benchmarks.common import WORK, interleaved, median_ratio, training
from compress.core.heap import keep_freed_memory
from compress.errors import CompressError
from compress.pipeline.launch import assembled
from compress.pipeline.recipes import load_recipe
from compress.pipeline.running import Run
from compress.reporting.tables import table
from compress.training.distributed.compressors import BLOCK, TopK

METHODS = {"plain DDP": {}}
METHODS |= {
    name: {"compression": {"name": name}}
    for name in ("dgc", "topk", "randomk", "sign", "qsgd", "fp16", "bf16", "powersgd")
}
METHODS |= {name: {"sync": {"name": name}} for name in ("local", "easgd", "downpour")}
RESNET18_PARAMETERS = 11_689_512
HOSTS = {"nncompress0": "10.77.0.1", "nncompress1": "10.77.0.2"}


def update() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    gradient, dgc = torch.randn(RESNET18_PARAMETERS), TopK(0.001, 0, momentum=0.9)
    buffer, residuals = (
        torch.empty_like(gradient),
        [torch.zeros(len(gradient) + -len(gradient) % BLOCK) for _ in range(2)],
    )
    contenders = {
        "topk alone": lambda: gradient.abs().topk(dgc.count(len(gradient), 0), sorted=False),
        "the next gradient": lambda: buffer.copy_(gradient),
        "DGC": lambda: dgc.decode(dgc.encode(buffer, residuals, 0)[None], buffer, 0),
    }
    times = interleaved(contenders, 20)
    rows = [
        [name, 1000 * statistics.median(times[name]), median_ratio(times[name], times["topk alone"])]
        for name in ("topk alone", "DGC")
    ]
    print(table(["", "ms", "× topk"], rows))


@contextmanager
def slow_link() -> Iterator[None]:
    """Two network namespaces of this machine, joined at 100 Mbit/s. It needs root and iproute2."""
    commands = [f"ip netns add {host}" for host in HOSTS]
    commands.append("ip link add wire netns {} type veth peer name wire netns {}".format(*HOSTS))
    for host, address in HOSTS.items():
        commands += [
            f"ip -n {host} addr add {address}/24 dev wire",
            f"ip -n {host} link set wire up",
            f"ip -n {host} link set lo up",
        ]
        commands.append(f"tc -n {host} qdisc add dev wire root tbf rate 100mbit burst 256kb latency 50ms")
    try:
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield
    finally:
        for host in HOSTS:
            subprocess.run(["ip", "netns", "delete", host], check=False)


def launch(in_namespaces: bool) -> None:
    """This command again, as two workers."""
    address = HOSTS["nncompress0"] if in_namespaces else "127.0.0.1"
    shared = {"MASTER_ADDR": address, "MASTER_PORT": "29577", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "wire" if in_namespaces else "lo"}
    workers = [
        subprocess.Popen(
            ["ip", "netns", "exec", host] * in_namespaces
            + [sys.executable, "-m", "benchmarks.distributed", *sys.argv[1:]],
            env=os.environ | shared | {"RANK": str(rank)},
        )
        for rank, host in enumerate(HOSTS)
    ]
    if any([worker.wait() for worker in workers]):  # noqa: C419
        raise SystemExit(1)


def _wire_bytes() -> int:
    counter = Path("/sys/class/net/wire/statistics/tx_bytes")
    return int(counter.read_text()) if counter.exists() else 0


def throughput(name: str, workers: int) -> None:
    """ResNet-50 on random 224-pixel images, four for each worker, after the warm-up."""
    block = json.loads(json.dumps(METHODS[name]))
    if name in ("dgc", "topk", "randomk"):
        block["compression"]["warmup"] = 0
    data = {"name": "random", "size": 224, "classes": 1000, "limit": 16, "batch_size": 4 * workers}
    recipe = {"model": {"name": "torchvision/resnet50"}, "data": data, "distributed": block}
    with assembled(load_recipe(recipe | {"train": training(50, 0.001) | {"validate_every": "100%"}}).recipe) as (
        agreed,
        group,
    ):
        trainer = Run(agreed, Path()).rehearsal(group)
        steps, count = trainer.steps(), 2 if workers > 1 and name in ("plain DDP", "fp16", "bf16") else 4
        list(islice(steps, 3 if name == "powersgd" else 1))
        before, wire, start = trainer.traffic(), _wire_bytes(), time.perf_counter()
        list(islice(steps, count))
        rate = 4 * workers * count / (time.perf_counter() - start)
        sent = (trainer.traffic().get("bytes_sent", 0) - before.get("bytes_sent", 0)) / count
    if not trainer.group.rank:
        label = name if workers > 1 else "one worker"
        print(
            f"{label:12}{rate:6.2f} images a second {sent:13,.0f} bytes a step, "
            f"{(_wire_bytes() - wire) / count:13,.0f} on the wire",
            flush=True,
        )


def accuracy(name: str, epochs: int, seed: int) -> None:
    """LeNet-5 on all of Fashion-MNIST."""
    recipe = {"data": {"name": "fashion-mnist"}, "train": training(epochs), "distributed": METHODS[name]}
    with assembled(load_recipe(recipe, [("seed", seed)]).recipe) as (agreed, group):
        run = Run(agreed, WORK)
        trainer = run.rehearsal(group)
        try:
            trainer.fit(lambda: None)
        except CompressError as error:  # all workers find a divergence together
            if not group.rank:
                print(f"{name:12} seed {seed}: {error}", flush=True)
            return
    if not group.rank:
        top1 = run.experiment.evaluate(trainer.model, "test")["top1"]
        print(f"{name:12} seed {seed}: test top-1 {top1:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("update", "link", "accuracy"))
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--epochs", type=int, default=10, help="for accuracy")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="for accuracy")
    args = parser.parse_args()
    if "RANK" in os.environ:
        for seed, method in product(args.seeds, args.methods):
            throughput(method, 2) if args.study == "link" else accuracy(method, args.epochs, seed)
    elif args.study == "update":
        update()
    elif args.study == "accuracy":
        launch(in_namespaces=False)
    else:
        torch.set_num_threads(1)
        throughput("plain DDP", 1)
        with slow_link():
            launch(in_namespaces=True)
