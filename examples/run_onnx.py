"""Run and time an exported classifier without torch. It needs onnxruntime, numpy and pillow.

python run_onnx.py model.onnx [picture.png]
"""

import json
import sys
import time

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
batch, channels, height, width = session.get_inputs()[0].shape

picture = ImageOps.exif_transpose(Image.open(sys.argv[2])) if len(sys.argv) > 2 else Image.new("RGB", (width, height))
picture = ImageOps.fit(picture.convert("L" if channels == 1 else "RGB"), (width, height))
pixels = (np.atleast_3d(picture) / 255 - about["mean"]) / about["std"]
inputs = pixels.transpose(2, 0, 1)[None].repeat(batch if isinstance(batch, int) else 1, axis=0).astype(np.float32)

times = []
for _ in range(60):
    start = time.perf_counter()
    logits = session.run(None, {"input": inputs})[0]
    times.append(time.perf_counter() - start)
print(f"{about['labels'][logits[0].argmax()]}, in {1000 * np.median(times[10:]):.3f} ms")
