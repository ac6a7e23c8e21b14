"""Checking that a file with a KV cache computes what its torch model does in one full pass."""

from typing import Any

import torch
from torch import Tensor

from compress.core.devices import seeded
from compress.core.generators import is_decoder
from compress.core.inputs import Inputs, named_inputs, resize_batch, take, tensors_in
from compress.core.probes import probe
from compress.exporting.cached import source_inputs
from compress.exporting.cached_files import CachedFile
from compress.exporting.errors import Check
from compress.exporting.saving import Content
from compress.exporting.verification import OTHERS, advised, comparison_of
from compress.generation.stepping import DECODER_TOKENS, takes

_BATCH, _TOKENS, _STEPS = 3, 12, 4
_LONG_TEXT, _TOKENS_TIMES_PARAMETERS = 600, 2**33
"""A decoder is also checked at this length, which exceeds Gemma's sliding window. A large one gets a shorter text."""


def verify_cached(content: Content, file: CachedFile, model: Any, example: Inputs) -> list[Check]:
    """Compare full passes, and then a prompt followed by single steps, each also in a padded batch."""
    with model.register_forward_hook(lambda _, inputs, outputs: tensors_in(outputs)[0]):  # The file gives only logits.
        return _checks(content, file, model, example)


def _checks(content: Content, file: CachedFile, model: Any, example: Inputs) -> list[Check]:
    batch = _decoder_batch(model, example, _TOKENS) if is_decoder(model) else _encoder_decoder_batch(model, example)
    comparison = comparison_of(content, file, model, {"at batch 1": take(batch, 0, 1), OTHERS: batch})
    checks = list(comparison.run().values())
    stepwise = {f"for a prompt and {_STEPS} steps, in a padded batch": batch}
    if is_decoder(model):
        parameters = sum(parameter.numel() for parameter in model.parameters())
        limit = getattr(model.config, "max_position_embeddings", None) or _LONG_TEXT
        if (length := min(_LONG_TEXT, limit, _TOKENS_TIMES_PARAMETERS // parameters)) > _TOKENS:
            stepwise[f"for {length} tokens"] = take(_decoder_batch(model, example, length), 0, 1)
    elif model.main_input_name == "input_features":  # The batch's values are perturbed, so its clips have no padding.
        stepwise["for a clip with its padding"] = take(batch, 0, 1) | source_inputs(model, take(example, 0, 1))
    files = [each for each in comparison.files if isinstance(each, CachedFile)]
    for each in files:
        each.steps = _STEPS
    checks += [comparison.check_further(name, inputs) for name, inputs in stepwise.items()]
    return [advised(check, comparison.advice) for check in checks]


def _some_tokens(known: Tensor, length: int) -> Tensor:
    """Return rows of the example's tokens in a random order. They are sure to be in the vocabulary."""
    known = known.flatten()
    return known[torch.randint(len(known), (_BATCH, length), generator=seeded("tokens"))].long()


def _decoder_batch(model: Any, example: Inputs, length: int) -> dict[str, Tensor]:
    """Return a batch of tokens whose rows after the first are padded on the left, as a batch of prompts is."""
    named = named_inputs(model, example)
    tokens = _some_tokens(named.get("input_ids", next(iter(named.values()))), length)
    mask = (torch.arange(length) >= 2 * torch.arange(_BATCH)[:, None]).long()
    positions = {"position_ids": (mask.cumsum(1) - 1).clamp_min(0)} if takes(model, "position_ids") else {}
    return {"input_ids": tokens, "attention_mask": mask, **positions}


def _encoder_decoder_batch(model: Any, example: Inputs) -> dict[str, Tensor]:
    known = named_inputs(model, example).get(DECODER_TOKENS, torch.arange(7))
    inputs = source_inputs(model, resize_batch(example, _BATCH)) | {DECODER_TOKENS: _some_tokens(known, _TOKENS)}
    batch: dict[str, Tensor] = probe(model, inputs, 2)
    return batch
