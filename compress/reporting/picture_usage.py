"""Usage code that turns `picture.png` into a file's input, with the same preprocessing as the run used."""

from collections.abc import Mapping
from typing import Any

from compress.core.resizing import LETTERBOX_FILL, draft_side, size_before_crop
from compress.core.signature import Port

Preparation = tuple[str, list[str]]
"""The preprocessing in words, and the lines of code that do it. They end by defining `inputs`, a batch of one."""


def whole_picture(port: Port, about: Mapping[str, Any]) -> Preparation:
    """Return the preprocessing for an image-to-image model: no resizing, and a crop only if the file needs one."""
    shape = [port.shape[axis] for axis in ((0, 3, 1, 2) if about.get("layout") == "nhwc" else range(4))]
    lines, multiple = _opening(len(about["mean"])), about.get("size_multiple", 1)
    if isinstance(shape[2], int):
        words = f"The file takes tiles that are {shape[3]} pixels wide and {shape[2]} high."
        lines.append(f"picture = picture.crop((0, 0, {shape[3]}, {shape[2]}))  # one tile")
    elif multiple > 1:
        words = f"The picture may have any size whose sides are multiples of {multiple}."
        lines.append(f"picture = picture.crop((0, 0, *(side - side % {multiple} for side in picture.size)))")
    else:
        words = "The picture may have any size."
    scaling, last_lines = _scaling(port, about)
    return f"{words} {scaling}", lines + last_lines


def resized_picture(port: Port, about: Mapping[str, Any], processor: str | None, notes_size: bool) -> Preparation:
    """Return the preprocessing for a model that takes pictures resized to one size.

    `processor` is the folder of a transformers processor that does all of it, if there is one. With `notes_size`, the
    code keeps the picture's original size as `picture_size`, for scaling boxes back to it.
    """
    channels, draft = len(about["mean"]), None
    if about["crop_mode"] == "letterbox":
        words, lines = _letterbox(about)
    elif about.get("resizing", "direct") == "direct":
        words, lines = _in_one_step(about)
        draft = None if notes_size else draft_side(about["size"], about["center_crop"])
    else:
        words, lines = _resize_then_crop(about)
    scaling, last_lines = _scaling(port, about)
    if processor is not None:
        lines, last_lines, draft = [], _by_processor(port.name, processor), None
    opening = _opening(channels, draft) + (["picture_size = picture.size"] if notes_size else [])
    return f"Open the picture as {'grey' if channels == 1 else 'RGB'}. {words} {scaling}", opening + lines + last_lines


def _letterbox(about: Mapping[str, Any]) -> Preparation:
    (height, width), fill = about["size"], about.get("fill", LETTERBOX_FILL)
    return f"Fit it into the top left of {width}×{height} pixels, and fill the rest with {fill}.", [
        f"zoom = min({width} / picture.width, {height} / picture.height)",
        f"resized = picture.resize([round(side * zoom) for side in picture.size], {_resampling(about)})",
        f"picture = Image.new(picture.mode, ({width}, {height}), {(fill,) * len(about['mean'])})",
        "picture.paste(resized)",
    ]


def _opening(channels: int, draft: int | None = None) -> list[str]:
    lines = ["from PIL import Image, ImageOps", "picture = Image.open('picture.png')"]
    if draft:
        lines.append(f"picture.draft(None, ({draft}, {draft}))  # decodes a large JPEG at a fraction of its size")
    return [*lines, f"picture = ImageOps.exif_transpose(picture).convert({'L' if channels == 1 else 'RGB'!r})"]


def _by_processor(name: str, folder: str) -> list[str]:
    return [
        "from transformers import AutoImageProcessor",
        f"processor = AutoImageProcessor.from_pretrained({folder!r})",
        f"inputs = {{{name!r}: np.asarray(processor([picture])['pixel_values'][0])[None]}}",
    ]


def _resampling(about: Mapping[str, Any]) -> str:
    return f"Image.Resampling.{about['interpolation'].upper()}"


def _fill(about: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in about["mean"])


def _in_one_step(about: Mapping[str, Any]) -> Preparation:
    (height, width), mode, share = about["size"], about["crop_mode"], about["center_crop"]
    size, margin, lines = (width, height), (1 - share) / 2, []
    if mode == "border":
        lines += [
            f"zoom = max(picture.width / {width}, picture.height / {height})",
            f"picture = ImageOps.pad(picture, (round({width} * zoom), round({height} * zoom)), 0, {_fill(about)})",
        ]
    if mode == "squash":
        lines += [
            f"box = np.tile(picture.size, 2) * {[margin, margin, 1 - margin, 1 - margin]}",
            f"picture = picture.resize({size}, {_resampling(about)}, tuple(box))",
        ]
    else:
        bleed = f", bleed={margin:.6g}" if margin > 0 else ""
        lines.append(f"picture = ImageOps.fit(picture, {size}, {_resampling(about)}{bleed})")
    verb = {"center": "Crop", "squash": "Stretch", "border": "Pad"}[mode]
    kept = f"keep the central {share:.1%}, " if share < 1 else ""
    return (
        f"{verb} it to the input's aspect, {kept}and resize it to {width}×{height} ({about['interpolation']}).",
        lines,
    )


def _resize_then_crop(about: Mapping[str, Any]) -> Preparation:
    """Return code that does what `core.resizing.resize_picture` does. A run checks that the two agree."""
    (height, width), mode = about["size"], about["crop_mode"]
    tall, wide = size_before_crop(about["size"], about["center_crop"])
    if mode == "squash":
        goal, lines = f"to {wide}×{tall}", [f"size = ({wide}, {tall})"]
    elif mode == "center" and tall == wide:
        goal = f"so that its shorter side is {wide}"
        lines = [f"size = [int({wide} * side / min(picture.size)) for side in picture.size]"]
    else:
        goal = f"to {'fit inside' if mode == 'border' else 'cover'} {wide}×{tall}"
        lines = [
            f"zoom = {'max' if mode == 'border' else 'min'}(picture.width / {wide}, picture.height / {tall})",
            "size = [round(side / zoom) for side in picture.size]",
        ]
    half = "int(excess / 2)" if about["resizing"] == "transformers" else "round(excess / 2)"
    if mode == "border":
        half = f"int(excess / 2) if excess < 0 else {half}"
    lines += [
        f"picture = picture.resize(tuple(size), {_resampling(about)})",
        f"left, top = ({half} for excess in (size[0] - {width}, size[1] - {height}))",
    ]
    if mode == "border":
        lines += [
            f"picture, resized = Image.new(picture.mode, ({width}, {height}), {_fill(about)}), picture",
            "picture.paste(resized, (-left, -top))",
        ]
    else:
        lines.append(f"picture = picture.crop((left, top, left + {width}, top + {height}))")
    verb = "pad it to" if mode == "border" else "keep the central"
    return f"Resize it {goal} ({about['interpolation']}), and {verb} {width}×{height} pixels.", lines


def _scaling(port: Port, about: Mapping[str, Any]) -> Preparation:
    words, channels = f"Scale pixels to 0..1, subtract {about['mean']} and divide by {about['std']}.", ""
    if about.get("channel_order") == "bgr":
        words, channels = f"Put its channels in the order blue, green, red. {words}", "[..., ::-1]"
    pixels = "pixels" if about.get("layout") == "nhwc" else "pixels.transpose(2, 0, 1)"
    rounded = "" if port.dtype.is_floating_point else ".round()"
    return words, [
        f"pixels = (np.atleast_3d(picture){channels} / 255 - {about['mean']}) / {about['std']}",
        f"inputs = {{{port.name!r}: {pixels}[None]{rounded}.astype(np.{port.type})}}",
    ]
