"""The answer of a detector: boxes, each with a score and a class."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from compress.answers.average_precision import (
    THRESHOLDS,
    Matches,
    average_precisions,
    hits_of,
    matched_boxes,
    mean_over_classes,
)
from compress.answers.box_decoders import (
    DECODERS,
    MOST_DETECTIONS,
    NMS_IOU,
    Decoder,
    OwnFunction,
    OwnPostProcessing,
    picture_size,
)
from compress.answers.logits import labels_line
from compress.config.spelling import setting
from compress.core.answer import Answer, Examples, Figures, NameOf, Reading, mean_of_each, random_signs
from compress.core.inputs import Inputs, named_outputs
from compress.core.statistics import Columns, Statistics
from compress.errors import InputError

CONFIDENT = 0.25
"""The score from which a detection is shown, and counts as true without labels. It is Ultralytics' default."""
_BOX_ERROR = 0.17
"""The Rayleigh scale of a detector's own localization error, measured as 1 - IoU with the true box.

With it, about 66% of the hits hold at IoU 0.75.
"""
_BOX_WEIGHT = 5.0
"""The weight of the box term in the imitation loss. It is a guess.

Moving a side by a tenth of the box costs as much as a KL divergence of 0.05 in its score.
"""
_NEGLIGIBLE = 1e-4
_FEWEST_BOXES = 10


class Boxes(Answer):
    """A detector's boxes, scored by COCO's mAP.

    Targets are rows of x1, y1, x2, y2, class and a flag for a crowd, in the input's pixels. Padding has class -1.
    """

    kind = "boxes"
    summary = "detections"
    metric = "map"
    unit = "points of mAP"
    row_name = "images"
    learns_from_targets = False
    enough_examples = 100
    evaluation_batch = 4

    _decoder: Decoder | None = None

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            name = self.context.decode
            self._decoder = (DECODERS.get(name, OwnFunction) if name else OwnPostProcessing)(self.context)
        return self._decoder

    def check(self, outputs: Any, examples: Examples) -> None:
        if self.context.decode is None and named_outputs(outputs).keys() >= {"logits", "pred_boxes"}:
            self.context.decode = "detr"
        if not (self.context.decode or self.context.finish):
            raise InputError(
                "the model does not say how its outputs hold boxes. Name a decoder, as in "
                f"{setting('answer.decode', 'yolov8')}. "
                f"The choices are {', '.join(DECODERS)} and file.py:function.",
                ("answer", "decode"),
            )
        if not self.decoder.fits(output := self.select(outputs), picture_size(examples.inputs)):
            raise InputError(
                f"the model gives an output of shape {list(output.shape)}, but {self.context.decode} needs "
                f"{self.decoder.wanted}, with scores in 0..1. Name another decoder, or another answer.output.",
                ("answer", "decode"),
            )
        if examples.targets is not None and (examples.targets.ndim != 3 or examples.targets.shape[2] not in (5, 6)):
            self.accepts_targets = False
        self.decoder.detections(self.read(outputs, examples.inputs).parts, examples.inputs)

    def read(self, outputs: Any, inputs: Inputs) -> Reading:
        return Reading(self.decoder.parts(self.select(outputs).float(), outputs, inputs))

    # Imitating the original, before non-maximum suppression

    def _divergences(self, student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
        """Return each picture's imitation loss. Each candidate's box error is weighted by the teacher's best score."""
        if not self.decoder.is_differentiable:
            pairs = [pair for pair in zip(student, teacher, strict=True) if pair[0].is_floating_point()]
            errors = [mean_of_each((a - b).square()) / b.var().clamp_min(1e-12) for a, b in pairs if a.shape == b.shape]
            return torch.stack(errors).mean(0) if errors else torch.zeros(len(student[0]))
        boxes, scores = _paired_rows(student, teacher[0]) if self.decoder.is_ranked else student[:2]
        now, was = (each.clamp(_NEGLIGIBLE, 1 - _NEGLIGIBLE) for each in (scores, teacher[1]))
        of_scores = was * (was / now).log() + (1 - was) * ((1 - was) / (1 - now)).log()
        shifts = F.huber_loss(boxes / _sides(teacher[0]), teacher[0] / _sides(teacher[0]), "none", 0.25).sum(2)
        of_boxes = 2 * _BOX_WEIGHT * _belief(teacher[1]) * shifts
        return (of_scores.sum((1, 2)) + of_boxes.sum(1)) / _belief(teacher[1]).sum(1).clamp_min(1)

    def imitation_loss(self, student: Reading, soft_targets: list[Tensor], temperature: float) -> Tensor:
        return self._divergences(student.parts, soft_targets).mean()

    def fisher_projection(self, reading: Reading, generator: torch.Generator) -> Tensor:
        if self.decoder.is_differentiable:
            boxes, scores = reading.parts[:2]
            belief, known = _belief(scores.detach())[..., None], scores.detach().clamp(_NEGLIGIBLE, 1 - _NEGLIGIBLE)
            scaled = [
                scores * (known * (1 - known)).rsqrt(),
                boxes / _sides(boxes.detach()) * (2 * _BOX_WEIGHT * belief).sqrt(),
            ]
            scaled = [each * belief.sum(1, keepdim=True).clamp_min(1).rsqrt() for each in scaled]
        else:
            floats = [each for each in reading.parts if each.is_floating_point() and each.numel() > 1]
            scaled = [each * (each.detach().var().clamp_min(1e-12) * each[0].numel()).rsqrt() for each in floats]
        return torch.stack([(each * random_signs(each, generator)).sum() for each in scaled]).sum()

    # Judging

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        found = self.decoder.detections(self.read(outputs, examples.inputs).parts, examples.inputs)
        truth = F.pad(examples.targets.float().cpu(), (0, 6 - examples.targets.shape[2]))
        hits = [hits_of(rows, boxes[boxes[:, 4] >= 0]) for rows, boxes in zip(found, truth, strict=True)]
        return {"found": _padded(found, -1), "hits": _padded(hits, 0), "truth": truth}

    def _precisions(self, rows: Statistics, against: str) -> dict[int, Tensor]:
        """Return each class's AP against the ground truth that `against` names.

        It is "labels" for the data's boxes, "confident" for the original's confident detections, or "likely" for all
        the original's detections, weighted by their scores.
        """
        found = rows["found"]
        if against == "labels":
            true_classes, weights = rows["truth"][..., 4], (rows["truth"][..., 4] >= 0) & (rows["truth"][..., 5] == 0)
        else:
            true_classes, scores = rows["original"][..., 5], rows["original"][..., 4].clamp_min(0)
            weights = scores if against == "likely" else scores >= CONFIDENT
        hits = rows["hits" if against == "labels" else f"{against}_hits"]
        matches = Matches(found[..., 4], found[..., 5], hits, true_classes, weights.float())
        return average_precisions(matches, rows.weights, interpolates=against != "likely")

    def _by_threshold(self, rows: Statistics, against: str) -> Tensor:
        means = mean_over_classes(self._precisions(rows, against), 1 if rows.weights is None else len(rows.weights))
        return means[0] if rows.weights is None else means

    def metrics(self, rows: Statistics) -> Figures:
        means = self._by_threshold(rows, "labels")
        return {"map": means.mean(-1), "map50": means[..., 0]}

    def is_guessing(self, rows: Statistics) -> bool:
        return float(self.metrics(rows)["map50"]) < 2

    def chance(self, rows: Statistics) -> float:
        return 0.0

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        found, before = (self.decoder.detections(each.parts, examples.inputs) for each in (reading, original))
        confident, likely, changes = [], [], []
        for now, was in zip(found, before, strict=True):
            confident.append(hits_of(now, _as_truth(was[was[:, 4] >= CONFIDENT])))
            likely.append(_likely_hits(now, was))
            changes.append(_unmatched_score(now, was) + _unmatched_score(was, now))
        return {
            "found": _padded(found, -1),
            "original": _padded(before, -1),
            "confident_hits": _padded(confident, 0),
            "likely_hits": _padded(likely, 0),
            "divergence": self._divergences(reading.parts, original.parts).cpu(),
            "change": torch.stack(changes),
        }

    def agreement(self, rows: Statistics) -> Figures:
        """Return the mAP with the original's confident detections as the ground truth."""
        return {"agreement": self._by_threshold(rows, "confident").mean(-1)}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        """Return the fall in the expected mAP, with the original's detections as an uncertain ground truth.

        Each of them is real with the probability of its score, and has a localization error. The agreement assumes that
        the original is perfect, so it falls far faster than the true mAP.
        """
        was, now = (self._precisions(rows, "likely") for rows in (before, after))
        mass = {label: float(before["original"][..., 4][before["original"][..., 5] == label].sum()) for label in was}
        if not (labels := [label for label in was if mass[label] >= min(0.5, max(mass.values()))]):
            return torch.zeros(() if before.weights is None else len(before.weights))
        drops = torch.stack([(was[label] - now[label]).mean(1) for label in labels]).nanmean(0).nan_to_num(0)
        return drops[0] if before.weights is None else drops

    # Reporting

    def by_class(self, before: Statistics | None, after: Statistics) -> list[dict[str, Any]]:
        against = "labels" if "truth" in after else "confident"
        was, now = ({} if rows is None else self._precisions(rows, against) for rows in (before, after))
        true = (
            after["truth"][..., 4]
            if "truth" in after
            else after["original"][..., 5][after["original"][..., 4] >= CONFIDENT]
        )
        return [
            {"name": self.label(label), "examples": int((true == label).sum())}
            | {"baseline": round(float(was[label].mean()), 2) if was else None}
            | {"compressed": round(float(precisions.mean()), 2)}
            for label, precisions in now.items()
        ]

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        was, now = (rows["found"][row][rows["found"][row][:, 4] >= CONFIDENT] for rows in (before, after))
        label = self._counted(after["truth"][row][:, 4]) if "truth" in after else None
        drawn = {"baseline": was.round(decimals=2).tolist(), "compressed": now.round(decimals=2).tolist()}
        return {
            "label": label,
            "baseline": self._counted(was[:, 5]),
            "compressed": self._counted(now[:, 5]),
            "boxes": drawn,
        }

    def _counted(self, classes: Tensor) -> str:
        counts = Counter(classes[classes >= 0].long().tolist())
        return ", ".join(f"{count} {self.label(label)}" for label, count in sorted(counts.items())) or "nothing"

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        if isinstance(self.decoder, OwnPostProcessing):
            return [
                "The original's own code turns the file's outputs into boxes. Any layers in that code ran in float."
            ]
        suppression = f", with overlaps above IoU {NMS_IOU} suppressed" if self.decoder.suppresses else ""
        return [f"The mAP counts up to {MOST_DETECTIONS} detections in each picture{suppression}."]

    def hidden_damage(self, before: Statistics, after: Statistics) -> list[str]:
        if (count := int((before["found"][..., 4] >= CONFIDENT).sum())) >= _FEWEST_BOXES:
            return []
        return [
            f"The original finds only {count} boxes with a score of {CONFIDENT} or more in the test pictures, so the "
            "verdict says little. Check answer.decode and the preprocessing, and give pictures that show its objects."
        ]

    def metadata(self) -> dict[str, Any]:
        """Add the name of a built-in decoder. A user's function is left out, as a file must never name code to run."""
        if self.context.decode not in DECODERS:
            return super().metadata()
        return super().metadata() | {"answer_decode": self.context.decode} | self.decoder.metadata()

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        if not (decoding := self.decoder.usage_lines(about)):
            return ["print([each.shape for each in outputs])  # Pass these to the detector's own post-processing."]
        axes = "1:3" if about.get("layout") == "nhwc" else "-2:"
        lines = [f"height, width = next(x for x in inputs.values() if x.ndim > 3).shape[{axes}]", *decoding]
        lines.append(f"kept = [n for n in np.argsort(-scores) if scores[n] >= {CONFIDENT}]")
        if self.decoder.suppresses:
            lines += _SUPPRESSION_LINES
        unit = "the input's pixels"
        if about.get("crop_mode") in ("letterbox", "squash") and about.get("center_crop", 1) == 1:
            is_letterbox, unit = about["crop_mode"] == "letterbox", "the picture's pixels"
            zooms = "np.array(picture_size) / [width, height]"
            lines.append(f"boxes = boxes * {f'max({zooms})' if is_letterbox else f'np.tile({zooms}, 2)'}")
        name = "labels[int(classes[n])]" if about.get("labels") else "int(classes[n])"
        return [
            *([labels_line(about)] if about.get("labels") else []),
            *lines,
            "for n in kept:",
            f"    print({name}, f'{{scores[n]:.2f}}', boxes[n].round(1))  # x1, y1, x2, y2 in {unit}",
        ]


_SUPPRESSION_LINES = [
    "areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)",
    "candidates, kept = kept, []",
    "for n in candidates:  # Keep a box unless a better one of its class overlaps it.",
    "    sides = np.minimum(boxes[n, 2:], boxes[kept, 2:]) - np.maximum(boxes[n, :2], boxes[kept, :2])",
    "    shared = sides.clip(0).prod(1)",
    f"    if not any((shared > {NMS_IOU} * (areas[n] + areas[kept] - shared)) & (classes[kept] == classes[n])):",
    "        kept.append(n)",
]


def _padded(rows: Iterable[Tensor], fill: float) -> Tensor:
    return torch.stack([F.pad(each.float(), (0, 0, 0, MOST_DETECTIONS - len(each)), value=fill) for each in rows])


def _as_truth(detections: Tensor) -> Tensor:
    return torch.column_stack([detections[:, :4], detections[:, 5], torch.zeros(len(detections))])


def _likely_hits(found: Tensor, original: Tensor) -> Tensor:
    """Return each detection's probability of being a hit at each IoU threshold.

    The original's own error follows a Rayleigh distribution, and the distance from its box adds to that in quadrature.
    """
    if not (len(found) and len(original)):
        return torch.zeros(len(found), len(THRESHOLDS))
    partners = matched_boxes(found, _as_truth(original), THRESHOLDS[:1])
    distances = 1 - box_iou(found[:, :4], original[:, :4]).gather(1, partners.clamp_min(0))
    room = ((1 - THRESHOLDS.float()).square() - distances.square()).clamp_min(0)
    chances: Tensor = original[partners, 4] * (1 - torch.exp(-room / (2 * _BOX_ERROR**2)))
    return chances.where(partners >= 0, 0)


def _unmatched_score(first: Tensor, second: Tensor) -> Tensor:
    """Add up the scores of one model's confident boxes that the other model lacks, or is far less sure of."""
    sure, others = first[first[:, 4] >= CONFIDENT], second[second[:, 4] >= 0.8 * CONFIDENT]
    return sure[matched_boxes(sure, _as_truth(others), THRESHOLDS[4:5])[:, 0] < 0, 4].sum()


def _sides(boxes: Tensor) -> Tensor:
    """Return each box's width and height, once for each corner. A box counts as at least 4 pixels wide."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp_min(4).repeat(1, 1, 2)


def _belief(scores: Tensor) -> Tensor:
    """Return each candidate's highest class score."""
    return scores.amax(2) if scores.numel() else scores.sum(2)


def _paired_rows(student: Sequence[Tensor], wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the student's boxes and scores in the order of the wanted boxes, each paired with its nearest."""
    rows = F.pad(torch.cat(list(student[:2]), 2), (0, 0, 0, 1))  # A row of zeros stands in if the student has none.
    nearest = torch.cdist(wanted, rows[..., :4].detach()).argmin(2, keepdim=True)
    paired = rows.gather(1, nearest.expand(-1, -1, 5))
    return paired[..., :4], paired[..., 4:]
