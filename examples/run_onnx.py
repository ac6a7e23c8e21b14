"""Run and time an exported model without torch. It needs onnxruntime and numpy, and pillow or tokenizers.

python run_onnx.py model.onnx [picture.png]
python run_onnx.py model.onnx "a sentence" ["the second of a pair"]
python run_onnx.py model.onnx 12.5 40 ...      (a table's numeric columns)
python run_onnx.py model.onnx "a prompt"       (a language model; a chat template needs jinja2)
python run_onnx.py decoder_model_merged.onnx speech.wav      (Whisper, which needs soundfile and soxr)
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

path, given = Path(sys.argv[1]), sys.argv[2:]
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
folder = path.resolve().parents[1] if path.resolve().parent.name == "onnx" else path.parent  # as in deploy/
about = {}
for key, value in session.get_modelmeta().custom_metadata_map.items():
    with contextlib.suppress(ValueError):  # Entries from another exporter need not be JSON.
        about[key] = json.loads(value)
names, (batch, *shape) = [each.name for each in session.get_inputs()], session.get_inputs()[0].shape
if about.get("layout") == "nhwc":
    shape = [shape[2], *shape[:2]]
if len(shape) == 3:
    from PIL import Image, ImageOps


def load_tokenizer():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


def from_text():
    tokenizer = load_tokenizer()
    tokenizer.enable_truncation(about["max_length"])
    tokens = tokenizer.encode(*given or ["An example."])
    fields = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
    return {name: np.array(fields[name], np.int64) for name in names}


def in_one_step(picture, size, resampling):
    if about.get("crop_mode") == "border":
        padded = (size * (picture.size / size).max()).round().astype(int)
        picture = ImageOps.pad(picture, tuple(padded), Image.Resampling.NEAREST, fill())
    kept = np.array(picture.size) if about.get("crop_mode") == "squash" else size * (picture.size / size).min()
    margin = np.maximum(picture.size - kept * about.get("center_crop", 1), 0) / 2
    return picture.resize(tuple(size), resampling, (*margin, *(picture.size - margin)))


def resized_then_cropped(picture, size, resampling):
    """This is how torchvision, timm and transformers do it."""
    larger = (size / about["center_crop"] + 1e-6).astype(int)
    if about["crop_mode"] == "center" and size[0] == size[1]:
        larger = larger * picture.size // min(picture.size)
    elif about["crop_mode"] != "squash":
        zoom = (max if about["crop_mode"] == "border" else min)(picture.size / larger)
        larger = np.round(picture.size / zoom).astype(int)
    halves = (larger - size) / 2
    margins = np.where((halves < 0) | (about["resizing"] == "transformers"), np.trunc(halves), halves.round())
    canvas = Image.new(picture.mode, tuple(size), fill())
    canvas.paste(picture.resize(tuple(larger), resampling), tuple(-margins.astype(int)))
    return canvas


def in_letterbox(picture, size, resampling):
    canvas = Image.new(picture.mode, tuple(size), (about.get("fill", 114),) * shape[0])
    fitted = np.round(picture.size * (size / picture.size).min()).astype(int)
    canvas.paste(picture.resize(tuple(fitted), resampling))
    return canvas


def fill():
    return tuple(round(255 * value) for value in about["mean"])


def from_picture():
    size = np.array(about.get("size", shape[1:])[::-1])
    picture = ImageOps.exif_transpose(Image.open(given[0])) if given else Image.new("RGB", tuple(size))
    resampling = Image.Resampling[about.get("interpolation", "bilinear").upper()]
    resize = in_one_step if about.get("resizing", "direct") == "direct" else resized_then_cropped
    resize = in_letterbox if about.get("crop_mode") == "letterbox" else resize
    pixels = np.atleast_3d(resize(picture.convert("L" if shape[0] == 1 else "RGB"), size, resampling))
    if about.get("channel_order") == "bgr":
        pixels = pixels[..., ::-1]
    pixels = ((pixels / 255 - about["mean"]) / about["std"]).astype(np.float32)
    return {names[0]: pixels if about.get("layout") == "nhwc" else pixels.transpose(2, 0, 1)}


def from_numbers():
    if len(given) != shape[0]:
        sys.exit(f"Give {shape[0]} numbers: {', '.join(about.get('inputs', []))}")
    return {names[0]: np.array(given, np.float32)}


def read_recording():
    import soundfile
    import soxr

    if not given:
        sys.exit("Give a recording.")
    channels, rate = soundfile.read(given[0], dtype="float32", always_2d=True)
    samples = soxr.resample(channels.mean(1), rate, about["sampling_rate"])
    if len(samples) > (most := about["max_seconds"] * about["sampling_rate"]):
        print(f"Only the first {about['max_seconds']} s are transcribed. Split a longer recording.", file=sys.stderr)
    return samples[:most]


def log_mel(samples):
    """Return Whisper's features: a spectrogram of the padded clip, on Slaney's mel scale."""
    settings = json.loads((folder / "preprocessor_config.json").read_bytes())
    size, rate = settings["n_fft"], settings["sampling_rate"]
    padded = np.pad(np.pad(samples, (0, settings["n_samples"] - len(samples))), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[:: settings["hop_length"]][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), settings["feature_size"] + 2)  # up to 8,000 Hz
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    triangles = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = [np.interp(np.fft.rfftfreq(size, 1 / rate), each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles]
    levels = np.log10(np.maximum(np.array(filters) @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)


def encoded():
    """Run the encoder, and return what the decoder takes of it."""
    name = "encoder_model.onnx" if path.name == "decoder_model_merged.onnx" else f"{path.stem}.encoder.onnx"
    encoder = onnxruntime.InferenceSession(path.with_name(name), providers=["CPUExecutionProvider"])
    if "sampling_rate" in about:
        return {"encoder_hidden_states": encoder.run(None, {"input_features": log_mel(read_recording())[None]})[0]}
    tokens = np.array([load_tokenizer().encode(*given or ["An example."]).ids], np.int64)
    (states,) = encoder.run(None, {"input_ids": tokens, "attention_mask": np.ones_like(tokens)})
    return {"encoder_hidden_states": states, "encoder_attention_mask": np.ones_like(tokens)}


def prompt_tokens():
    """A chat model gets the text as a user's message."""
    text = " ".join(given) or "Hello"
    if not (template := folder / "chat_template.jinja").exists():
        return load_tokenizer().encode(text).ids
    from jinja2.sandbox import SandboxedEnvironment

    special = json.loads((folder / "tokenizer_config.json").read_bytes())
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    chat = special | {"messages": [{"role": "user", "content": text}], "add_generation_prompt": True}
    text = environment.from_string(template.read_text("utf-8")).render(chat, strftime_now=time.strftime)
    return load_tokenizer().encode(text, add_special_tokens=False).ids


def generate(rules, feed):
    """Yield the likeliest token again and again. The file's `present` outputs are the next call's past."""
    past = [port for port in session.get_inputs() if port.name.startswith("past_key_values")]
    feed |= {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in past}
    tokens, seen = [], 0
    while len(tokens) < rules["max_length"]:
        prompt = rules["prompt"][len(tokens) :]
        if prompt and prompt[0] is not None:
            tokens.append(prompt[0])
            continue
        feed["input_ids"], feed["use_cache_branch"] = np.array([tokens[seen:]], np.int64), np.array([seen > 0])
        feed["attention_mask"] = np.ones((1, len(tokens)), np.int64)
        feed["position_ids"] = np.arange(seen, len(tokens), dtype=np.int64)[None]
        logits, *present = session.run(None, {name: feed[name] for name in names})
        feed |= {port.name: values for port, values in zip(past, present, strict=True) if values.size}
        seen, logits = len(tokens), logits[0, -1]
        if prompt:  # Whisper names the language.
            tokens.append(max(rules["languages"], key=logits.__getitem__))
            continue
        logits[rules.get("suppressed", [])] = -np.inf
        if seen == len(rules["prompt"]):
            logits[rules.get("suppressed_at_first", [])] = -np.inf
        if (token := int(logits.argmax())) in rules["end"]:
            return
        tokens.append(token)
        yield token
    print(f"\nThe text was cut at the limit of {rules['max_length']} tokens.", end="", file=sys.stderr)


def stream_reply():
    from tokenizers.decoders import DecodeStream

    tokenizer, stream, count, start = load_tokenizer(), DecodeStream(skip_special_tokens=True), 0, time.perf_counter()
    if "decoding" in about:
        tokens = generate(about["decoding"], encoded())
    else:
        prompt = prompt_tokens()
        length = min(len(prompt) + 200, about.get("max_positions") or sys.maxsize)
        tokens = generate({"prompt": prompt, "end": about["end_tokens"], "max_length": length}, {})
    for token in tokens:
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        count += 1
    print(f"\n{count} tokens in {time.perf_counter() - start:.2f} s")


if "cache" in about:
    stream_reply()
    sys.exit()
if "sampling_rate" in about:
    sys.exit("report.html has the code that runs a CTC model. It uses the model's own feature extractor.")
one = from_text() if "input_ids" in names else from_picture() if len(shape) == 3 else from_numbers()
inputs = {name: value[None].repeat(batch if isinstance(batch, int) else 1, axis=0) for name, value in one.items()}
for port in session.get_inputs():
    if port.type != "tensor(float)":
        kind = port.type.removeprefix("tensor(").removesuffix(")")
        inputs[port.name] = (inputs[port.name] if "float" in kind else inputs[port.name].round()).astype(kind)
times = []
for _ in range(60):
    start = time.perf_counter()
    output = session.run(None, inputs)[0][0]
    times.append(time.perf_counter() - start)

# The report's own code turns the outputs of other kinds of model into an embedding, tags, a span and so on.
is_class = about.get("answer", "class") in ("class", "mask")
if is_class and about["labels"] and len(output) == len(about["labels"]):  # one class, or those among an image's pixels
    answer = ", ".join(about["labels"][number] for number in np.unique(output.argmax(0)))
else:
    answer = np.array2string(output, precision=4, threshold=8)
    if about.get("answer", "values") not in ("class", "values"):
        print("This is the raw first output. To turn it into a result, such as an embedding, use report.html's code.")
print(f"{answer}, in {1000 * np.median(times[10:]):.3f} ms")
