"""Physical removal of the channels that contribute nothing."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from compress.config.times import Window
from compress.core.inputs import Inputs
from compress.core.layers import layer_weights
from compress.core.modules import predict, relative_error, tensor_at, tolerance_for
from compress.core.policy import Plan, Policy
from compress.core.probes import probe, runs_on
from compress.core.samples import Samples
from compress.core.state import Cut, Patches, state_of
from compress.errors import CheckError, first_line
from compress.graph.capture import capture, install_thinned
from compress.graph.channels import find_coupling
from compress.graph.coupling import Coupling, Flags, Slot
from compress.graph.rewritten import Graphs, Rewritten
from compress.graph.widths import in_place_of, replace_tensors
from compress.pruning.quotas import unit_flags, weakest

log = logging.getLogger(__name__)


class Thinner(Policy):
    idle_between_updates = replayable = True
    sides: Sequence[str | None] = (None,)
    """The `side` argument of `dead_channels` for each thinning pass, in order."""

    def __init__(self, window: Window, model: nn.Module, samples: Samples) -> None:
        super().__init__(model, window)
        self.samples = samples
        capture(model, samples.example())
        self.plan = Plan("thin: remove the channels that contribute nothing", list(layer_weights(model)))

    def thin(self) -> bool:
        """Thin the model, and return whether anything was removed."""
        cuts = [thin_model(self.model, self.samples.example(), side) for side in self.sides]
        return any(cuts)

    def update(self, step: int) -> None:
        if not self.thin() and step == self.window.last_update:
            log.warning("thin found no channel to remove. It removes what filter or channel pruning has masked.")

    def reached_after(self) -> int:
        return self.window.start


def silence(model: nn.Module, coupling: Coupling, removed: Flags) -> None:
    """Mask the filters, affine terms and input columns of these channels, so that removing them changes no output."""
    keep: dict[str, Tensor] = {}
    for slot in coupling.slots.values():
        if slot.role != "follower" and removed[slot.labels].any():
            tensor = tensor_at(model, slot.tensor)
            if isinstance(tensor, nn.Parameter):
                flags = slot.spread(torch.from_numpy(~removed[slot.labels]).to(tensor.device), tensor)
                keep[slot.tensor] = keep.get(slot.tensor, flags) & flags
    if keep:
        masks = state_of(model).masks
        masks.narrow(list(keep), [flags.float() for flags in keep.values()])
        masks.awaits_thinning = True


def dead_channels(model: nn.Module, coupling: Coupling, side: str | None = None) -> Flags:
    """Flag the labels that no layer reads, or that are zero wherever they are read. This checks weights, not masks.

    `side` selects only one kind: "filters" that write zeros, or input "channels" that nothing reads.
    """

    def used(slots: list[Slot], blank_counts: bool) -> Flags:
        members = []
        for slot in slots:
            nonzero = slot.rows(tensor_at(model, slot.tensor).detach()).ne(0).any(1).cpu().numpy()
            # A layer that is all zeros is taken to be zero-initialized, and is kept because it may still learn.
            members.append(slot.labels[nonzero | (blank_counts and not nonzero.any())])
        return unit_flags(coupling, members)

    filters = coupling.with_role("filter")
    # A depthwise convolution, which has no input slot, only passes on the zeros that it is given.
    sources = [slot for slot in filters if side is None or (slot.tensor, 1 - slot.dim) in coupling.slots]
    written = used(sources, True) | used(coupling.with_role("affine"), False) | unit_flags(coupling, coupling.noisy)
    read = used(coupling.with_role("input"), True)
    alive = {None: written & read, "filters": written, "channels": read}[side]
    return unit_flags(coupling, [slot.labels for slot in filters]) & ~alive


def thin_model(model: nn.Module, example: Inputs, side: str | None = None) -> dict[str, Cut]:
    """Thin in place, and check the result. If the check fails, the model is left as it was."""
    graphs = capture(model, example)
    coupling = find_coupling(model, graphs)
    removed = weakest(coupling, np.where(dead_channels(model, coupling, side), 0.0, np.inf))
    cuts = remove_channels(model, example, graphs, coupling, removed)
    masks = state_of(model).masks
    masks.refresh({name: cut.take for name, cut in cuts.items()})
    masks.awaits_thinning = False
    if cuts:
        values = sum(cut.old.numel() - cut.new.numel() for cut in cuts.values())
        log.info(f"Thinning removed {values:,} values from {len(cuts)} tensors.")
        state_of(model).edited(cuts)
    return cuts


def remove_channels(
    model: nn.Module, example: Inputs, graphs: Graphs, coupling: Coupling, removed: Flags
) -> dict[str, Cut]:
    cuts = _cuts(model, coupling, ~removed)
    if not cuts:
        return cuts
    batch, state = probe(model, example), state_of(model)
    earlier, earlier_patches = Rewritten.of(model), state.patches
    expected = predict(model, batch)
    # In training mode, if the model runs in it, only shapes are compared: dropout masks change with the widths.
    shapes = _training_shapes(model, batch) if runs_on(model, batch, training=True) else None
    replace_tensors(model, {name: cut.new for name, cut in cuts.items()})
    # The model's own code is kept wherever it still works.
    if earlier or _mismatch(model, batch, expected, shapes):
        rewrite = partial(install_thinned, model, graphs, _patches(coupling, ~removed), example)
        if problem := _mismatch(model, batch, expected, shapes, rewrite):
            replace_tensors(model, {name: cut.old for name, cut in cuts.items()})
            Rewritten.uninstall(model)
            if earlier:
                Rewritten.install(model, earlier.graphs, earlier_patches)
            raise CheckError(f"the thinned model {problem}, so thinning was undone.")
    return cuts


def _cuts(model: nn.Module, coupling: Coupling, keep: Flags) -> dict[str, Cut]:
    slots: dict[str, list[Slot]] = {}
    # Columns are cut before rows, because in a grouped convolution a column's channel depends on the row.
    for slot in sorted(coupling.slots.values(), key=lambda slot: -slot.dim):
        if not keep[slot.labels].all():
            slots.setdefault(slot.tensor, []).append(slot)
    cuts = {}
    for name, axes in slots.items():
        old = tensor_at(model, name)
        take = partial(_take, [(slot, torch.from_numpy(keep[slot.labels])) for slot in axes])
        cuts[name] = Cut(old, in_place_of(old, take(old.detach())), take)
    return cuts


def _take(axes: list[tuple[Slot, Tensor]], tensor: Tensor) -> Tensor:
    for slot, keep in axes:
        tensor = slot.take(tensor, keep)
    return tensor


def _patches(coupling: Coupling, keep: Flags) -> Patches:
    patches: Patches = {"eval": {}, "train": {}}
    pinned = coupling.pinned()
    for size in coupling.literals:
        if not pinned[size.labels].all():
            patches[size.mode][size.key] = size.patch(keep[size.labels])
    return patches


def _training_shapes(model: nn.Module, batch: Inputs) -> list[torch.Size]:
    return [output.shape for output in predict(model, batch, training=True)]


def _mismatch(
    model: nn.Module,
    batch: Inputs,
    expected: list[Tensor],
    shapes: list[torch.Size] | None,
    first: Callable[[], None] = lambda: None,
) -> str | None:
    """Call `first`, and then describe how the model fails or differs from what is expected. Return None if neither."""
    try:
        first()
        error = relative_error(predict(model, batch), expected)
        same_shapes = shapes is None or shapes == _training_shapes(model, batch)
    except Exception as failure:
        return f"does not run ({first_line(failure)})"
    if error > tolerance_for(expected):
        return f"differs from the masked one by {error:.2g} of the largest output"
    return None if same_shapes else "differs from the masked one in the shapes of its outputs during training"
