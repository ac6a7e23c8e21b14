"""Importance criteria. The lowest scores are pruned first."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from compress.core.inputs import call
from compress.core.modules import preserve_state, tensor_at
from compress.core.samples import Samples
from compress.errors import InputError


def l1(rows: Tensor) -> Tensor:
    """Return each row's mean absolute value, as in "Pruning Filters for Efficient ConvNets" (Li 2017).

    A mean, unlike a sum, makes rows of different lengths comparable.
    """
    return rows.abs().mean(1)


def l2(rows: Tensor) -> Tensor:
    return rows.square().mean(1).sqrt()


def geometric_median(rows: Tensor) -> Tensor:
    """Return the sum of each row's distances to all nonzero rows. A filter close to all others is replaceable.

    The criterion is from "Filter Pruning via Geometric Median" (He 2019).
    """
    alive = rows[rows.ne(0).any(1)]
    return torch.cdist(rows, alive).sum(1)


def largest(rows: Tensor) -> Tensor:
    return rows.abs().amax(1)


def apoz(rows: Tensor) -> Tensor:
    """Return each row's fraction of nonzero activations, which is 1 - APoZ from "Network Trimming" (Hu 2016)."""
    return rows.ne(0).float().mean(1)


Criterion = Callable[[Tensor], Tensor]
WEIGHT_CRITERIA: dict[str, Criterion] = {"l1": l1, "l2": l2, "max": largest, "geometric_median": geometric_median}
ACTIVATION_CRITERIA: dict[str, Criterion] = {"activation": l1, "apoz": apoz}


def taylor(
    samples: Samples, names: Sequence[str], batches: int, group_sums: Callable[[list[Tensor]], Tensor]
) -> Tensor:
    """Return the first-order Taylor score (Σ w·∂L/∂w)² of each group of weights, averaged over batches.

    The criterion is from "Importance Estimation for Neural Network Pruning" (Molchanov 2019).
    """
    total, count = torch.zeros(()), 0
    for products in weight_gradient_products(samples, names, batches):
        total, count = total + group_sums(products).square(), count + 1
    return samples.broadcast(total / count)


def weight_gradient_products(samples: Samples, names: Sequence[str], batches: int) -> Iterator[list[Tensor]]:
    """Yield w·∂L/∂w of the named weights for each batch."""
    assert samples.loss
    model = samples.model
    weights = [tensor_at(model, name) for name in names]
    frozen = [weight for weight in weights if not weight.requires_grad]
    # Use eval mode. In training mode, batch norm makes the loss invariant to a filter's scale, so each sum is zero.
    with preserve_state(model):
        try:
            for weight in frozen:
                weight.requires_grad_(True)
            for batch in samples.batches(batches):
                with torch.enable_grad():
                    loss = samples.loss(call(model, batch.inputs), batch.targets)
                    gradients = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
                yield [weight.detach() * gradient for weight, gradient in zip(weights, gradients, strict=True)]
        finally:
            for weight in frozen:
                weight.requires_grad_(False)


def require_data(samples: Samples, criterion: str) -> None:
    if criterion in ("taylor", "reconstruction", *ACTIVATION_CRITERIA) and samples.data is None:
        raise InputError(f"{criterion} needs data. Pass data=, an iterable of (inputs, targets).", ("criterion",))
    if criterion == "taylor" and samples.loss is None:
        raise InputError("taylor needs a loss. Pass loss=, a function of (outputs, targets).", ("criterion",))
