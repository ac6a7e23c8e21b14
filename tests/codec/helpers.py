import struct
import zlib
from pathlib import Path

import numpy as np
import torch

from compress.codec.network import Bands, Layout, Network, Spectrum, rounded
from compress.core.resizing import fit_image
from compress.data.images import open_image, to_pixels
from compress.data.standard import SAMPLES

FIXTURES = Path(__file__).parent / "fixtures"


def cat(height=24, width=36, channels=3):
    return to_pixels(fit_image(open_image(SAMPLES / "cat.png"), [height, width], 1, "bicubic"), channels)


def mean_colour(picture):
    return picture.float().mean((1, 2), keepdim=True).round().to(torch.uint8).expand_as(picture)


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def random_network(seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(1, 4))
    encoding = Spectrum(count, 5) if random.random() < 0.5 else Bands(tuple(range(1, count)))
    height, width, *units = random.integers(1, 20, random.integers(3, 7)).tolist()
    layout = Layout(height, width, int(random.choice([1, 3])), encoding, tuple(units))
    matrices = []
    for shape in layout.shapes:
        values = random.laplace(size=shape) * (random.random(shape) < random.choice([0, 0.2, 1]))
        matrices.append(rounded(values, 10 ** random.uniform(-4, 0, random.choice([1, shape[0]]))))
    return Network(layout, matrices, (0.5,) * layout.channels)
