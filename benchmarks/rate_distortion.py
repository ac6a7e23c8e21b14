"""PSNR against bits a pixel over the Kodak images: .siren files beside JPEG, JPEG 2000, WebP and COIN's figures.

Each image's result is kept as soon as it is known, so an interrupted run continues where it stopped.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from benchmarks.common import WORK, kodak_images
from compress.cli import options
from compress.codec.container import unpack
from compress.codec.encoder import encode
from compress.codec.rendering import picture_psnr, render
from compress.codec.rivals import RIVALS, Score, rival_score
from compress.core.files import write_file
from compress.data.images import open_image, to_pixels
from compress.reporting import plots
from compress.reporting.tables import table

FOLDER = WORK / "rate-distortion"
FORMATS = [".siren", *RIVALS]
COIN = ([0.160, 0.307], [24.64, 26.41])
"""Bits a pixel and PSNR as published (Dupont 2021). They are means over all 24 Kodak images."""
Result = dict[str, Any]


def at_equal_size(picture: Tensor, name: str, size: int) -> Score | None:
    """Whole-number qualities miss the size, so PSNR is interpolated between the files on either side of it."""
    below = rival_score(picture, name, size)
    if below is None or below.bytes >= size:
        return below
    larger = (rival_score(picture, name, round(size * 1.03**step)) for step in range(1, 25))
    above = next((score for score in larger if score and score.bytes > size), below)
    psnr = np.interp(np.log(size), np.log([below.bytes, above.bytes]), [below.psnr, above.psnr])
    return Score(min(size, above.bytes), float(psnr))


def measured(image: Path, bpp: float, seconds: float) -> Result:
    """Each format's [bits a pixel, PSNR], or None where Pillow lacks it."""
    path = FOLDER / f"{bpp:g}bpp-{seconds:g}s" / f"{image.stem}.json"
    if not path.exists():
        picture, start = to_pixels(open_image(image)), time.perf_counter()
        content = encode(picture, bpp, seconds)
        own = (len(content), picture_psnr(picture, render(unpack(content))))
        result: Result = {"image": image.stem, "seconds": time.perf_counter() - start}
        rivals = {name: at_equal_size(picture, name, len(content)) for name in RIVALS}
        for name, score in {".siren": own, **rivals}.items():
            result[name] = score and [8 * score[0] / picture[0].numel(), score[1]]
        write_file(path.with_suffix(".siren"), content)
        write_file(path, json.dumps(result))
    stored: Result = json.loads(path.read_text())
    return stored


def mean_of(results: list[Result]) -> Result:
    mean: Result = {"image": "mean", "seconds": fmean(result["seconds"] for result in results)}
    for name in FORMATS:
        points = [result[name] for result in results]
        mean[name] = [fmean(values) for values in zip(*points, strict=True)] if all(points) else None
    return mean


def row(result: Result) -> list[Any]:
    cells = [result[name] and f"{result[name][1]:.2f} at {result[name][0]:.3f}" for name in FORMATS]
    return [result["image"], f"{result['seconds']:.0f}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bpp", type=options.positive, nargs="+", default=[0.15], help="one rate or several")
    parser.add_argument("--seconds", type=options.positive, default=120.0, help="for each image and rate")
    parser.add_argument("--images", type=options.count, metavar="N", help="only the first N")
    args = parser.parse_args()
    images, means = kodak_images()[: args.images], []
    for bpp in sorted(args.bpp):
        results = [measured(image, bpp, args.seconds) for image in images]
        means.append(mean_of(results))
        print(f"PSNR in dB at bits a pixel, for --bpp {bpp:g}")
        print(table(["image", "seconds", *FORMATS], map(row, [*results, means[-1]])), end="\n\n", flush=True)
    print("COIN, published, over all 24 images:", ", ".join(f"{y} at {x:.3f}" for x, y in zip(*COIN, strict=True)))
    curves = {
        name: ([mean[name][0] for mean in means], [mean[name][1] for mean in means])
        for name in FORMATS
        if all(mean[name] for mean in means)
    }
    curves["COIN (published, 24 images)"] = COIN
    figure = plots.line_plot(curves, "bits a pixel", f"mean PSNR over {len(images)} images (dB)", large=True)
    write_file(path := FOLDER / "plot.png", plots.render(figure, "png"))
    print(f"Wrote {path}.")


if __name__ == "__main__":
    main()
