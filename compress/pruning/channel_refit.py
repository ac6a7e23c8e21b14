"""The reconstruction error of removing channels, and the least-squares refit of the layers that read them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from compress.core.modules import copy_model
from compress.core.state import state_of
from compress.graph.coupling import PINNED, ChannelScores, Coupling, Flags
from compress.pruning.allocation import isotonic_regression
from compress.pruning.reconstruction import LayerProblem, Reconstruction
from compress.pruning.surgeon import removal_costs


def reconstruction_costs(walk: Reconstruction, coupling: Coupling) -> ChannelScores:
    """Return for each label the harm that removing its unit adds, once each layer's cheaper units are removed."""
    units, free = coupling.units(), ~coupling.pinned()
    slots = {slot.tensor: slot for slot in coupling.with_role("input") if free[slot.labels].any()}
    totals = np.zeros(coupling.count)
    for problem in walk.problems(slots):
        columns = _by_column(problem, np.where(free, units, PINNED)[slots[problem.name].labels])
        for part, owners in zip(problem.slices, columns, strict=True):
            dtype = torch.float64 if owners.shape[1] <= 512 and part.weight.device.type != "mps" else torch.float32
            weights = part.weight.to(dtype, copy=True)
            for weight, inverse, owner in zip(weights, part.inverse().to(dtype), owners, strict=True):
                if members := [np.flatnonzero(owner == unit) for unit in np.unique(owner[owner != PINNED])]:
                    groups = pad_sequence(list(map(torch.from_numpy, members)), True, -1).to(weight.device)
                    order, costs = removal_costs(weight, inverse, groups)
                    # Break ties by removal order, since only the first of two duplicate channels is cheap to remove.
                    totals[owner[[members[n][0] for n in order]]] += isotonic_regression(
                        problem.sensitivity * np.array(costs)
                    ) * (1 + 1e-9 * np.arange(len(order)))
    return totals[units]


def refit_readers(walk: Reconstruction, coupling: Coupling, removed: Flags) -> None:
    """Refit the layers that read the removed channels, so that they use only the remaining ones.

    Nothing reads the removed channels afterwards, so masking their filters causes no further change.
    """
    slots = {slot.tensor: slot for slot in coupling.with_role("input") if removed[slot.labels].any()}
    masks = state_of(walk.model).masks
    for problem in walk.problems(slots, copy_model(walk.model), weighted=False):
        columns = _by_column(problem, ~removed[slots[problem.name].labels])
        kept = [torch.from_numpy(flags).to(problem.slices[0].weight.device) for flags in columns]
        solutions = [part.solve_for_columns(flags) for part, flags in zip(problem.slices, kept, strict=True)]
        if problem.name in masks:  # single weights may have been pruned before
            allowed = zip(problem.slices, solutions, problem.sliced(masks[problem.name] != 0), kept, strict=True)
            solutions = [part.polish(solution, flags & each[:, None]) for part, solution, flags, each in allowed]
        problem.write(solutions)
        masks.apply()


def _by_column(problem: LayerProblem, by_channel: NDArray[Any]) -> list[NDArray[Any]]:
    """Expand one value per input channel to an array of shape (groups, columns) for each slice."""
    columns = by_channel.reshape(problem.operation.groups, -1).repeat(problem.shape[2:].numel(), 1)
    return np.array_split(columns, len(problem.slices), 1)
