"""Exporting Whisper so that the padding after a clip costs little time.

Whisper pads every clip to 30 seconds, and its attention needs that padding: without it, the decoder falls into loops.
But neighbouring tokens of padding are nearly alike. So each group of them is replaced by its mean, and attention adds
the logarithm of the group's size to that token's scores, so that it counts as the whole group. That is the proportional
attention of "Token Merging" (Bolya 2023), and it needs no training.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from compress.core.generators import is_encoder_decoder
from compress.core.internals import assume
from compress.errors import InputError

_LARGEST_GROUP = 6
"""On noisy clips of 3 to 8 seconds, whisper-tiny's KL divergence is 0.0035 with groups of 6, and twice that with 15."""
_SPARE_GROUPS = 2
"""This many groups after the end of the clip stay unmerged."""
_UNMERGED_END = 0.02
"""This share at the end of the 30 seconds stays unmerged. Merging it too more than doubles the KL divergence."""


def can_merge_padding(model: Any) -> bool:
    """Tell whether the model is a Whisper, whose encoder reads a fixed length without a mask."""
    return is_encoder_decoder(model) and model.config.model_type == "whisper"


@contextmanager
def merged_padding(model: Any) -> Iterator[None]:
    """Make the model merge its padding within the block."""
    if not can_merge_padding(model):
        raise InputError("is only for Whisper, which pads each clip to 30 seconds. Remove it.", ("merge_padding",))
    encoder, merger = model.get_encoder(), _Merger(model.config.max_source_positions)
    hooks = [
        (encoder, merger.find_end),
        (encoder.layers[0], merger.merge),
        *((layer.self_attn, merger.weigh_groups) for layer in encoder.layers),
        *((layer.encoder_attn, merger.weigh_groups) for layer in model.get_decoder().layers),
    ]
    with ExitStack() as handles:
        for module, hook in hooks:
            handles.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


class _Merger:
    """The forward pre-hooks that merge the padding. All clips of a batch are taken to be as long as the longest."""

    def __init__(self, tokens: int) -> None:
        self.size = max(size for size in range(1, _LARGEST_GROUP + 1) if tokens % size == 0)
        self.groups = tokens // self.size
        self.first_of_the_end = self.groups - math.ceil(_UNMERGED_END * self.groups)
        self._is_merged: list[Tensor] = []
        """A flag for each group, which `find_end` passes to `merge`."""

    def find_end(self, encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Find the groups of padding. They come after the last frame that differs from the final one."""
        features = args[0] if args else kwargs["input_features"]
        differs = (features != features[:, :, -1:]).float().amax((0, 1)).view(self.groups, -1).amax(1)
        numbers = torch.arange(self.groups)
        is_padding = numbers > (numbers * differs).max() + _SPARE_GROUPS
        self._is_merged = [is_padding & (numbers < self.first_of_the_end)]

    def merge(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Replace the tokens of each group of padding by their mean."""
        (states, *others), is_merged = args, self._is_merged.pop()
        means = states.unflatten(1, (self.groups, self.size)).mean(2)
        is_kept = torch.cat([~is_merged[:, None].expand(-1, self.size).flatten(), is_merged])
        kept = is_kept.nonzero()[:, 0]
        assume(kept.shape[0] >= self.groups)
        return (torch.cat([states, means], 1).index_select(1, kept), *others), kwargs

    def weigh_groups(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Give the attention a mask that weighs each merged token by the size of its group.

        The number of tokens tells how many of them are merged, so the decoder's file needs no further input.
        """
        keys = kwargs["key_value_states"] if "key_value_states" in kwargs else kwargs["hidden_states"]
        count = keys.shape[1]
        whole_groups = (count - self.groups) // max(self.size - 1, 1)
        is_merged = torch.arange(count) >= whole_groups * self.size
        return args, kwargs | {"attention_mask": (is_merged * math.log(self.size))[None, None, None]}
