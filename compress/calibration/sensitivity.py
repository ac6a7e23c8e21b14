"""Estimating how sensitive a model's output is to noise in each layer's output."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.core.answer import Answer, random_signs
from compress.core.devices import bfloat16_products, seeded
from compress.core.inputs import Inputs, batch_size, split_batch, tensors_in, values_per_input
from compress.core.modules import device_of, preserve_state
from compress.core.padding import real_tokens, without_padding
from compress.graph.operators import operator_of
from compress.graph.parts import feeds, parts_of, runner_for

_VALUES_PER_PASS, _TOKENS_PER_PASS = 1 << 19, 512
_MOST_VALUES, _MOST_INPUTS = 1 << 22, 256


def sensitivities(
    model: nn.Module,
    graph: fx.Graph,
    layers: Collection[fx.Node],
    batches: Iterable[Inputs],
    find_answer: Callable[[], Answer],
) -> dict[fx.Node, float]:
    """Estimate for each layer the loss from noise of variance 1 in one output channel, by the Fisher information.

    The loss is the answer's imitation loss, such as the KL divergence of logits, so it needs no labels. A layer's
    errors at neighbouring positions are correlated and add up, so the noise has the spatial pattern of the layer's own
    outputs. All channels of a layer share one estimate, since separate ones would overfit the few samples.
    """
    totals: dict[fx.Node, Tensor] = {}

    def by_position(node: fx.Node, values: Tensor) -> Tensor:
        values = values.detach().float().movedim(-1 if operator_of(node, model).kind == "linear" else 1, 1)
        return values.reshape(*values.shape[:2], -1)

    def see(node: fx.Node, pattern: Tensor, gradient: Tensor) -> None:
        totals[node] = totals.get(node, 0) + (by_position(node, gradient) * pattern).sum(2).square().mean(1).sum() / 2

    def watch(node: fx.Node, value: Tensor) -> Callable[[Tensor], None]:
        return partial(see, node, _pattern(by_position(node, value)))

    count = watch_gradients(model, graph, layers, batches, find_answer, watch)
    return {node: float(total) / count for node, total in totals.items() if 0 < total < torch.inf}


@torch.enable_grad()
@bfloat16_products()
def watch_gradients(
    model: nn.Module,
    graph: fx.Graph,
    watched: Collection[fx.Node],
    batches: Iterable[Inputs],
    find_answer: Callable[[], Answer | None],
    watch: Callable[[fx.Node, Tensor], Callable[[Tensor], None]],
) -> int:
    """Backpropagate the answer's Fisher projection, and return the number of inputs that were used.

    `watch` gets the value of each watched node, and returns the function that is to get its gradient.
    """
    count, generator = 0, seeded("sensitivity")
    # A graph of parts, such as a detector's, does not end in the model's answer.
    answer = find_answer() if list(parts_of(graph)) == [""] else None
    for inputs in (piece for batch in batches for piece in split_batch(batch, _inputs_per_pass(model, batch))):
        values = dict(feeds(model, graph, inputs)[0])
        anchor = torch.zeros((), device=device_of(model), requires_grad=True)
        runner, noise = runner_for(model, values), 0 * anchor
        with preserve_state(model), torch.autograd.graph.saved_tensors_hooks(_copy_unless_leaf, lambda tensor: tensor):
            for node in graph.nodes:
                if node.op != "placeholder":
                    values[node] = runner.run_node(node)
                if node in watched:
                    values[node] = values[node] + anchor
                    values[node].register_hook(watch(node, values[node]))
                elif node.op == "output" and answer:
                    noise = noise + answer.fisher_projection(answer.read(values[node], inputs), generator)
                elif node.op == "output":
                    noise = noise + _relative_projection(values[node], real_tokens(model, inputs), generator)
        torch.autograd.grad(noise, anchor)
        if (count := count + batch_size(inputs)) >= min(_MOST_INPUTS, _MOST_VALUES // values_per_input(inputs)):
            break
    return count


def _inputs_per_pass(model: nn.Module, batch: Inputs) -> int:
    """Return how many inputs to backpropagate at once, given that all their activations are held in memory.

    Text has a lower limit, since a token is one input value but becomes thousands of activations.
    """
    if masks := real_tokens(model, batch):
        return max(1, _TOKENS_PER_PASS // masks[0].shape[1])
    return max(1, _VALUES_PER_PASS // values_per_input(batch))


def _pattern(outputs: Tensor) -> Tensor:
    """Return the spatial pattern of each channel's noise, which is the standardized output of the channel before it.

    A channel's own output would be correlated with its gradient through the ReLU.
    """
    if outputs.shape[2] == 1:
        return outputs.new_ones(())
    deviation, mean = torch.std_mean(outputs, (0, 2), keepdim=True)
    return ((outputs - mean) / deviation.clamp_min(1e-12)).roll(1, 1)


def _copy_unless_leaf(tensor: Tensor) -> Tensor:
    """Copy a tensor that is saved for the backward pass, unless it is a leaf such as a weight.

    A model that was written for inference only may overwrite its activations in place.
    """
    return tensor.detach() if tensor.is_leaf else tensor.detach().clone()


def _relative_projection(outputs: Any, masks: list[Tensor], generator: torch.Generator) -> Tensor:
    """Return a random projection of the outputs, for a graph that has no answer to take the Fisher projection of.

    This is the case where a graph ends before the model does. The loss is then the outputs' relative squared error.
    """
    total = torch.zeros(())
    for output in filter(Tensor.is_floating_point, tensors_in(outputs)):
        values = without_padding(output, masks).float().nan_to_num(0, 0, -1e4)
        scale = (len(output) / values.detach().square().sum().clamp_min(1e-20)).sqrt()
        total = total + (values * random_signs(values, generator)).sum() * scale
    return total
