"""A trial thinning of a copy before training starts, so that the real one can't fail later."""

import copy

import numpy as np
import torch
from torch import nn

from compress.core.devices import seeded
from compress.core.inputs import Inputs, call
from compress.core.modules import BATCH_NORMS, copy_model, preserve_state
from compress.core.probes import probe, runs_on
from compress.errors import CheckError, InputError
from compress.graph.coupling import Coupling
from compress.graph.parts import graph_of
from compress.graph.rewritten import Graphs
from compress.pruning.quotas import unit_flags, weakest
from compress.pruning.thinning import remove_channels, silence


def unsafe_layers(model: nn.Module, example: Inputs, graphs: Graphs, coupling: Coupling) -> dict[str, str]:
    """Return the weights whose filters fail a trial thinning, each with the reason. They are found by bisection."""
    lively = _enlivened(model, example)
    scores = np.random.default_rng(0).random(coupling.count)

    def failures(groups: list[list[str]]) -> dict[str, str]:
        slots = [slot for slot in coupling.with_role("filter") if any(slot.tensor in group for group in groups)]
        tried = unit_flags(coupling, [slot.labels for slot in slots])
        removed = weakest(coupling, np.where(tried, scores, np.inf), [(s.labels, len(s.labels) // 2) for s in slots])
        subject = copy.deepcopy(lively)
        silence(subject, coupling, removed)
        try:
            remove_channels(
                subject, example, {mode: graph_of(g.nodes) for mode, g in graphs.items()}, coupling, removed
            )
        except CheckError as error:
            if len(groups) == 1:
                return dict.fromkeys(groups[0], f"in a trial, {str(error).removesuffix(', so thinning was undone.')}")
            return failures(groups[: len(groups) // 2]) | failures(groups[len(groups) // 2 :])
        return {}

    return failures(coupling.groups())


@torch.no_grad()
def _enlivened(model: nn.Module, example: Inputs) -> nn.Module:
    """Return a copy with near-zero parameters randomized and batch norm statistics re-estimated.

    Zero weights or stale statistics can keep the signal from reaching the output, which would hide wrong wiring. The
    copy keeps its hooks, since some models collect their hidden states with them.
    """
    lively, generator = copy_model(model), seeded("trial")
    if not runs_on(lively, example):
        raise InputError(
            f"a copy of {type(model).__name__} does not run, and removing channels is tried on a copy first. A hook "
            "that is a lambda or a nested function still refers to the original model. Make it a method."
        )
    for module in lively.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.abs().max() > 1e-4:
                parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    norms = [module for module in lively.modules() if isinstance(module, BATCH_NORMS) and module.track_running_stats]
    if norms:
        for norm in norms:
            norm.momentum = 1.0
        with preserve_state(lively):
            for norm in norms:
                norm.train()
            call(lively, probe(model, example))
        for norm in norms:
            assert norm.running_var is not None
            norm.running_var.add_(norm.running_var.mean() * 0.1 + 1e-3)  # a few inputs underestimate it
    return lively
