"""Decoders for the output format of each family of detectors. Each decodes in torch, and also as usage code."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from compress.config import usercode
from compress.core.answer import AnswerContext
from compress.core.inputs import Inputs, batch_size, named_outputs, tensors_in
from compress.errors import InputError

LOWEST_SCORE, NMS_IOU = 0.01, 0.65
"""The score threshold and the IoU threshold of non-maximum suppression (NMS). They are YOLOX's settings for COCO."""
MOST_DETECTIONS, _MOST_OF_A_CLASS = 300, 100
"""The most detections kept for a picture, in all and of one class. COCO counts at most 100 of a class."""
_YOLOX_STRIDES = (8, 16, 32, 64)
_BEST_CLASS = "scores, classes = class_scores.max(1), class_scores.argmax(1)"
_CORNERS = "boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)"


def picture_size(inputs: Inputs) -> tuple[int, int]:
    """Return the height and the width of a model's input, whether its channels come first or last."""
    if not (shapes := [each.shape for each in tensors_in(inputs) if each.ndim >= 4]):
        raise InputError("the answer 'boxes' needs a model that takes pictures.", ("answer",))
    first, second, third = shapes[0][-3:]
    return (second, third) if first <= 4 else (first, second)


def _corners(centres_and_sizes: Tensor) -> Tensor:
    corners: Tensor = box_convert(centres_and_sizes, "cxcywh", "xyxy")
    return corners


class Decoder:
    """Turns a detector's outputs into detections. Each subclass reads one output format."""

    wanted = ""
    """The expected shape of the output, in words for error messages."""
    suppresses = True
    """Whether the candidates need non-maximum suppression."""
    is_differentiable = True
    """Whether `parts` decodes boxes and scores differentiably. If not, it returns the raw outputs."""
    is_ranked = False
    """Whether the model sorts its rows, so that two models' rows have to be paired by their boxes."""

    def __init__(self, context: AnswerContext) -> None:
        self.context = context

    def fits(self, output: Tensor, size: tuple[int, int]) -> bool:
        return True

    def parts(self, output: Tensor, outputs: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        """Return, by default, all candidates' corners as (batch, candidates, 4), and their scores for each class.

        `output` is the one that the answer reads, and `outputs` has all of them.
        """
        raise NotImplementedError

    def candidates(self, parts: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
        """Return each picture's rows of x1, y1, x2, y2, score and class."""
        scores, classes = parts[1].max(2, keepdim=True)
        return [rows[rows[:, 4] > LOWEST_SCORE] for rows in torch.cat([parts[0], scores, classes], 2)]

    def detections(self, parts: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
        """Return each picture's final rows on the CPU, the best first."""
        found = []
        for candidates in self.candidates(parts, inputs):
            rows = candidates.detach().float().cpu()
            rows = rows[rows.isfinite().all(1) & (rows[:, 4] > 0)]
            if self.suppresses:
                rows = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5].long(), NMS_IOU).sort().values]
            rows = rows[rows[:, 4].argsort(descending=True, stable=True)][:MOST_DETECTIONS]
            rank_in_class = (rows[:, 5:] == rows[:, 5]).tril().sum(1)
            found.append(rows[rank_in_class <= _MOST_OF_A_CLASS])
        return found

    def metadata(self) -> dict[str, Any]:
        """Return what the outputs have shown about their format, so that `usage_lines` can do without them."""
        return {}

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        """Return Python lines that compute `boxes`, `scores` and `classes` from `output`, `height` and `width`."""
        raise NotImplementedError


class YoloV8(Decoder):
    wanted = "[batch, 4 + classes, candidates]"

    def fits(self, output: Tensor, size: tuple[int, int]) -> bool:
        return output.ndim == 3 and output.shape[1] > 4 and _are_probabilities(output[:, 4:])

    def parts(self, output: Tensor, outputs: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        return _corners(output.mT[..., :4]), output.mT[..., 4:]

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        return ["centres, sizes, class_scores = np.split(output[0].T, [2, 4], 1)", _CORNERS, _BEST_CLASS]


class YoloV5(Decoder):
    wanted = "[batch, candidates, 5 + classes]"

    def fits(self, output: Tensor, size: tuple[int, int]) -> bool:
        return output.ndim == 3 and output.shape[2] > 5 and _are_probabilities(output[..., 4:])

    def parts(self, output: Tensor, outputs: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        return _corners(output[..., :4]), output[..., 4:5] * output[..., 5:]

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        return [*self._split_lines(), _CORNERS, _BEST_CLASS]

    def _split_lines(self) -> list[str]:
        return [
            "centres, sizes, objectness, class_scores = np.split(output[0], [2, 4, 5], 1)",
            "class_scores = objectness * class_scores",
        ]


class YoloX(YoloV5):
    """Decodes YOLOX's rows: a centre as an offset from its grid cell, and log width and height, all in strides."""

    wanted = "[batch, cells, 5 + classes], with a row for each cell of the grids at strides 8, 16 and 32"
    strides: tuple[int, ...] = _YOLOX_STRIDES[:3]

    def fits(self, output: Tensor, size: tuple[int, int]) -> bool:
        cells = np.cumsum([(size[0] // stride) * (size[1] // stride) for stride in _YOLOX_STRIDES]).tolist()
        if not super().fits(output, size) or output.shape[1] not in cells:
            return False
        self.strides = _YOLOX_STRIDES[: cells.index(output.shape[1]) + 1]
        return True

    def parts(self, output: Tensor, outputs: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        height, width = picture_size(inputs)
        grids = [
            torch.cartesian_prod(torch.tensor([stride]), torch.arange(height // stride), torch.arange(width // stride))
            for stride in self.strides
        ]
        cells = torch.cat(grids).to(output)
        strides, centres = cells[:, :1], output[..., :2] + cells[:, 1:].flip(1)
        boxes = _corners(torch.cat([centres, output[..., 2:4].clamp(max=10).exp()], 2) * strides)
        return boxes, output[..., 4:5] * output[..., 5:]

    def metadata(self) -> dict[str, Any]:
        return {"answer_strides": list(self.strides)}

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        strides = [int(stride) for stride in about.get("answer_strides", self.strides)]
        cells = f"[(x, y, s) for s in {strides} for y in range(height // s) for x in range(width // s)]"
        return [
            *self._split_lines(),
            f"cells, strides = np.split(np.array({cells}), [2], 1)",
            "centres, sizes = (centres + cells) * strides, np.exp(sizes) * strides",
            _CORNERS,
            _BEST_CLASS,
        ]


class EndToEnd(Decoder):
    """Reads the rows of a detector that outputs final detections, which need no non-maximum suppression."""

    wanted = "rows of x1, y1, x2, y2, score and class"
    suppresses, is_ranked = False, True

    def fits(self, output: Tensor, size: tuple[int, int]) -> bool:
        return output.ndim in (2, 3) and output.shape[-1] == 6 and _are_probabilities(output[..., 4])

    def parts(self, output: Tensor, outputs: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        rows = output if output.ndim == 3 else output.reshape(batch_size(inputs), len(output) // batch_size(inputs), 6)
        return rows[..., :4], rows[..., 4:5], rows[..., 5:]

    def candidates(self, parts: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
        return list(torch.cat(list(parts), 2))

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        return ["rows = output.reshape(-1, 6)", "boxes, scores, classes = rows[:, :4], rows[:, 4], rows[:, 5]"]


class Detr(Decoder):
    """Decodes DETR, whose last class is "no object", and its successors, which score each class with a sigmoid."""

    wanted = "logits of [batch, queries, classes], beside boxes of [batch, queries, 4]"
    suppresses = False
    _has_empty_class, _box_output = True, 1

    def parts(self, output: Tensor, outputs: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        named = named_outputs(outputs)
        fitting = [name for name, each in named.items() if each.shape == (*output.shape[:2], 4) and each is not output]
        if output.ndim != 3 or not fitting:
            raise InputError(f"decode: detr needs {self.wanted}. Name the logits with answer.output.", ("answer",))
        name = "pred_boxes" if "pred_boxes" in fitting else fitting[-1]
        self._box_output = list(named).index(name)
        self._has_empty_class = output.shape[2] != len(self.context.labels or ())
        height, width = picture_size(inputs)
        boxes = _corners(named[name].float()) * output.new_tensor([width, height, width, height])
        return boxes, output.softmax(2)[..., :-1] if self._has_empty_class else output.sigmoid()

    def metadata(self) -> dict[str, Any]:
        return {"answer_empty_class": self._has_empty_class, "answer_box_output": self._box_output}

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        has_empty_class = about.get("answer_empty_class", self._has_empty_class)
        box_output = int(about.get("answer_box_output", self._box_output))
        softmax = [
            "odds = np.exp(output[0] - output[0].max(1, keepdims=True))",
            "class_scores = (odds / odds.sum(1, keepdims=True))[:, :-1]",
        ]
        return [
            *(softmax if has_empty_class else ["class_scores = 1 / (1 + np.exp(-output[0]))"]),
            f"centres, sizes = np.split(outputs[{box_output}][0] * [width, height, width, height], 2, 1)",
            _CORNERS,
            _BEST_CLASS,
        ]


class _FromRawOutputs(Decoder):
    is_differentiable = False

    def parts(self, output: Tensor, outputs: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        return tuple(tensors_in(outputs))


class OwnFunction(_FromRawOutputs):
    """Calls the user's function with one picture's outputs, as arrays that have a batch axis of 1."""

    def candidates(self, parts: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
        function, count, found = usercode.resolve(str(self.context.decode)), batch_size(inputs), []
        arrays = [(part if part.shape[:1] == (count,) else part[None]).detach().cpu().numpy() for part in parts]
        for number in range(count):
            result = function(*(array[number : number + 1].copy() for array in arrays))
            try:
                boxes, scores, classes = (np.asarray(each, np.float32) for each in result)
                found.append(torch.from_numpy(np.column_stack([boxes.reshape(-1, 4), scores.ravel(), classes.ravel()])))
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"{self.context.decode} must return boxes of [n, 4], n scores and n classes ({error}).",
                    ("answer", "decode"),
                ) from None
        return found

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        source, _, name = str(self.context.decode).rpartition(":")
        loader = "run_path" if source.endswith(".py") else "run_module"
        return [
            f"from runpy import {loader}",
            f"decode = {loader}({source!r})[{name!r}]",
            "boxes, scores, classes = (np.asarray(each) for each in decode(*outputs))",
        ]


class OwnPostProcessing(_FromRawOutputs):
    """Hands the network's outputs back to the detector's own code, as torchvision's detectors need."""

    suppresses = False

    def candidates(self, parts: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
        assert self.context.finish
        found = self.context.finish(parts, inputs)
        return [torch.column_stack([each["boxes"], each["scores"], each["labels"]]) for each in found]

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        """Return lines that run torchvision's own post-processing, or no lines if that is impossible without weights.

        It is possible only for a detector that torchvision builds by name, and that has no layers after its head.
        """
        if not (built := about.get("torchvision_detector")):
            return []
        return [
            "from torch import from_numpy, no_grad",
            "from torchvision.models import get_model",
            f"detector = get_model({built['name']!r}, weights_backbone=None, **{built['args']!r}).eval()",
            "pictures = from_numpy(next(iter(inputs.values())))",
            "features = no_grad()(detector.backbone)(detector.transform(pictures)[0].tensors)  # Only their sizes "
            "count.",
            "head = "
            "{port.name.removeprefix('head_'): from_numpy(x) for port, x in zip(session.get_outputs(), outputs)}",
            "detector.backbone.forward, detector.head.forward = lambda _: features, lambda _: head",
            "found = detector(pictures)[0]",
            "boxes, scores, classes = (found[key].numpy() for key in ('boxes', 'scores', 'labels'))",
        ]


def _are_probabilities(values: Tensor) -> bool:
    return not ((values < -1e-3) | (values > 1.001)).any()


DECODERS: dict[str, type[Decoder]] = {
    "yolov8": YoloV8,
    "yolov5": YoloV5,
    "yolox": YoloX,
    "end_to_end": EndToEnd,
    "detr": Detr,
}
