"""COCO's mean average precision (mAP), computed from per-picture statistics so that it can be bootstrapped.

A detection is a row of x1, y1, x2, y2, score and class. A true box has the same corners, its class, and a flag for a
crowd, which is a region that counts neither for nor against a detection.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

THRESHOLDS = torch.from_numpy(np.linspace(0.5, 0.95, 10))
"""A detection is a hit if its IoU with a true box is at least the threshold. The AP is averaged over these."""
HIT, IGNORED = 1.0, -1.0
_RECALLS = torch.from_numpy(np.linspace(0, 1, 101))


class Matches(NamedTuple):
    """Detections matched to true boxes. Each tensor has a row for each picture, and padding has the class -1."""

    scores: Tensor
    classes: Tensor
    hits: Tensor
    """For each detection and threshold, this is `HIT`, `IGNORED`, 0 for a miss, or the probability of a hit."""
    true_classes: Tensor
    true_weights: Tensor
    """How much each true box counts: 1, 0 for a crowd, or the probability that it is real."""


def matched_boxes(detections: Tensor, truth: Tensor, thresholds: Tensor = THRESHOLDS) -> Tensor:
    """Return the index of the true box that each detection matches at each threshold, or -1.

    The detections must be sorted best first. Each matches the unmatched box of its class with the highest IoU. Failing
    that it matches a crowd, which can be matched any number of times.
    """
    taken = np.full((len(detections), len(thresholds)), -1)
    if not (len(detections) and len(truth)):
        return torch.from_numpy(taken)
    overlaps = _overlaps(detections.double(), truth.double()).where(detections[:, 5:] == truth[:, 4], 0).numpy()
    is_crowd, limits = truth[:, 5].numpy() > 0, thresholds.numpy()[:, None]
    is_free = np.ones((len(thresholds), len(truth)), bool)
    for number in np.flatnonzero(overlaps.max(1) >= limits.min()):
        # Adding 1 ranks every single object above every crowd.
        ranks = np.where((overlaps[number] >= limits) & (is_free | is_crowd), overlaps[number] + ~is_crowd, 0)
        best, is_found = len(truth) - 1 - ranks[:, ::-1].argmax(1), ranks.max(1) > 0
        taken[number, is_found] = best[is_found]
        is_free[is_found, best[is_found]] = False
    return torch.from_numpy(taken)


def _overlaps(detections: Tensor, truth: Tensor) -> Tensor:
    """Return the IoU of all pairs. For a crowd it is the share of the detection that lies inside."""
    first, second = detections[:, :4], truth[:, :4]
    sides = torch.minimum(first[:, None, 2:], second[:, 2:]) - torch.maximum(first[:, None, :2], second[:, :2])
    inside = sides.clamp_min(0).prod(2) / box_area(first)[:, None]
    return torch.where(truth[:, 5] > 0, inside, box_iou(first, second)).nan_to_num(0)


def hits_of(detections: Tensor, truth: Tensor) -> Tensor:
    """Return `HIT`, `IGNORED` or 0 (a miss) for each detection and IoU threshold."""
    outcomes = torch.cat([torch.where(truth[:, 5] > 0, IGNORED, HIT), torch.zeros(1)])
    return outcomes[matched_boxes(detections, truth)]


def average_precisions(matches: Matches, weights: Tensor | None = None, interpolates: bool = True) -> dict[int, Tensor]:
    """Return each class's AP in percent, as (resamples, thresholds). It is NaN in a resample without that class.

    `weights` tells how often each picture counts in each resample. With `interpolates`, this is COCO's 101-point
    interpolated AP. Without, it is the plain area under the precision-recall curve, which suits hits that are
    probabilities.
    """
    weights = torch.ones(1, len(matches.scores)) if weights is None else weights
    weights, matches = weights.double(), Matches(*(each.cpu() for each in matches))
    found = {}
    for label in matches.true_classes[matches.true_weights > 0].unique().tolist():
        true_count = weights @ matches.true_weights.where(matches.true_classes == label, 0).sum(1).double()
        gained, counted = _counts_at_hits(matches, label, weights)
        precision = gained.cumsum(2) / counted.clamp_min(1e-12)
        recall = gained.cumsum(2) / true_count[:, None, None]
        if interpolates:
            best_from_here = torch.cat(
                [precision.flip(2).cummax(2).values.flip(2), precision.new_zeros(*precision.shape[:2], 1)], 2
            )
            reached = torch.searchsorted(recall.contiguous(), _RECALLS.expand(*recall.shape[:2], -1).contiguous())
            area = best_from_here.gather(2, reached).mean(2)
        else:
            area = (precision * gained).sum(2) / true_count[:, None]
        found[int(label)] = (100 * area).where(true_count[:, None] > 0, torch.nan).float()
    return found


def _counts_at_hits(matches: Matches, label: int, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight of each hit of a class, and the total weight of the detections ranked up to that hit.

    Both are (resamples, thresholds, hits). Only detections that are a hit at some threshold are listed, since the
    precision peaks only there.
    """
    pictures, places = (matches.classes == label).nonzero(as_tuple=True)
    order = matches.scores[pictures, places].argsort(descending=True, stable=True)
    pictures, hits = pictures[order], matches.hits[pictures[order], places[order]].double()
    is_peak = (hits > 0).any(1)
    next_peak = is_peak.cumsum(0) - is_peak.long()
    used, rows = pictures.unique(return_inverse=True)
    by_picture = hits.new_zeros(len(used), int(is_peak.sum()) + 1, hits.shape[1])
    by_picture.index_put_((rows, next_peak), (hits != IGNORED).double(), accumulate=True)
    counted = torch.einsum("rp,pht->rth", weights[:, used], by_picture[:, :-1].cumsum(1))
    return weights[:, None, pictures[is_peak]] * hits[is_peak].clamp_min(0).T, counted


def mean_over_classes(precisions: dict[int, Tensor], resamples: int) -> Tensor:
    """Return the mean AP for each resample and threshold. It is 100 where there was nothing to find."""
    if not precisions:
        return torch.full((resamples, len(THRESHOLDS)), 100.0)
    return torch.stack(list(precisions.values())).nanmean(0).nan_to_num(100)
