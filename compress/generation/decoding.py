"""Choosing tokens from logits: by greedy decoding, to evaluate transcripts, or by sampling, for calibration text."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from compress.core.generators import is_encoder_decoder
from compress.errors import InputError, suggest
from compress.generation.stepping import Stepper

_MOST_TEXT_TOKENS = 128
"""A model without a limit of its own, such as T5, generates at most this many tokens."""
_DEFAULT_MAX_LENGTH = 20
"""transformers has written this default into many configs, so it is not taken for the model's own limit."""
_NEUTRAL_SETTINGS = {
    "num_beams": 1,
    "do_sample": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
}


@dataclass
class Decoding:
    """The rules of greedy decoding. They are stored in an exported file's metadata, for the code that runs it."""

    prompt: list[int | None]
    """The tokens that every output begins with. None stands for the likeliest of `languages`."""
    end: list[int]
    """Any of these tokens ends the output."""
    max_length: int
    """The maximum number of tokens, including the prompt."""
    languages: list[int] = field(default_factory=list)
    """Whisper's language tokens, if the model has to detect the language."""
    suppressed: list[int] = field(default_factory=list)
    """These tokens are never generated."""
    suppressed_at_first: list[int] = field(default_factory=list)
    """These tokens are not generated directly after the prompt."""

    @classmethod
    def of(cls, config: Mapping[str, Any], language: str | None = None) -> Self:
        """Read an encoder-decoder's rules from its config and its generation config, joined into one mapping."""
        start = config.get("decoder_start_token_id")
        prompt = [config.get("bos_token_id") if start is None else start, *_further_prompt(config, language)]
        if prompt[0] is None:
            raise InputError("the model's config has no decoder_start_token_id, so it can't generate.", ("model",))
        languages = sorted((config.get("lang_to_id") or {}).values()) if None in prompt else []
        suppressed, at_first = (
            [token for token in config.get(key) or () if token < config.get("vocab_size", math.inf)]
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        suppressed += [tokens[0] for tokens in config.get("bad_words_ids") or () if len(tokens) == 1]
        return cls(prompt, end_tokens(config), _max_length(config, len(prompt)), languages, suppressed, at_first)


def _max_length(config: Mapping[str, Any], prompt_length: int) -> int:
    if positions := config.get("max_target_positions"):
        return int(positions)
    own = config.get("max_length") if config.get("max_length") != _DEFAULT_MAX_LENGTH else None
    if config.get("max_new_tokens"):
        own = prompt_length + config["max_new_tokens"]
    return int(min(own or _MOST_TEXT_TOKENS, config.get("max_position_embeddings") or math.inf))


def unapplied_settings(config: Mapping[str, Any]) -> list[str]:
    """Return the keys of a generation config that change its outputs, but that `greedy` does not apply."""
    return [key for key, neutral in _NEUTRAL_SETTINGS.items() if config.get(key) not in (None, neutral)]


def end_tokens(config: Mapping[str, Any]) -> list[int]:
    ends = config.get("eos_token_id")
    return [ends] if isinstance(ends, int) else list(ends or ())


def _further_prompt(config: Mapping[str, Any], language: str | None) -> list[int | None]:
    """Return the forced tokens that follow the start token.

    For Whisper, those are the language, the task and the token that turns timestamps off.
    """
    languages = config.get("lang_to_id") if config.get("is_multilingual", True) else None
    if language and not languages:
        raise InputError("this model has no tokens for languages. Remove this key.", ("language",))
    forced = [token for _, token in sorted(config.get("forced_decoder_ids") or ())]
    if "no_timestamps_token_id" not in config:
        if config.get("forced_bos_token_id") is not None:
            return [config["forced_bos_token_id"]]
        return [token for token in forced if token is not None]
    if not languages:
        return [config["no_timestamps_token_id"]]
    tasks, language = config["task_to_id"], language or config.get("language")
    spoken = _language_token(language, languages) if language else _first_among(forced, languages)
    task = tasks.get(config.get("task")) or _first_among(forced, tasks) or tasks["transcribe"]
    return [spoken, task, config["no_timestamps_token_id"]]


def _first_among(tokens: list[int | None], named: Mapping[str, int]) -> int | None:
    return next((token for token in tokens if token in named.values()), None)


def _language_token(language: str, tokens: Mapping[str, int]) -> int:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(name := language.lower().strip("<|> "), name)
    if f"<|{code}|>" not in tokens:
        known = [each for each, code in TO_LANGUAGE_CODE.items() if f"<|{code}|>" in tokens]
        raise InputError(f"the model knows no language '{language}'. {suggest(name, known)}", ("language",))
    return tokens[f"<|{code}|>"]


@torch.no_grad()
def greedy(step: Stepper, rules: Decoding) -> list[int]:
    """Return the prompt and the tokens that follow it, without the one that ends the output."""
    tokens: list[int] = []
    seen = 0

    def next_logits() -> Tensor:
        nonlocal seen
        logits, seen = step(torch.tensor([tokens[seen:]]))[0, -1].float().cpu(), len(tokens)
        return logits

    for token in rules.prompt:
        tokens.append(rules.languages[next_logits()[rules.languages].argmax()] if token is None else token)
    suppressed = rules.suppressed + rules.suppressed_at_first
    while len(tokens) < rules.max_length:
        logits = next_logits()
        logits[suppressed] = -math.inf
        if (token := int(logits.argmax())) in rules.end:
            break
        tokens.append(token)
        suppressed = rules.suppressed
    return tokens


@torch.no_grad()
def sample(step: Stepper, first: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Continue a batch of tokens to this length, drawing from the model's own distribution."""
    pieces = [first]
    for _ in range(length - first.shape[1]):
        cumulative = step(pieces[-1])[:, -1].float().softmax(1).cumsum(1).cpu()
        levels = torch.rand(len(first), 1, generator=generator) * cumulative[:, -1:]
        pieces.append(torch.searchsorted(cumulative, levels).clamp_(max=cumulative.shape[1] - 1))
    return torch.cat(pieces, 1)


def described_generation(model: Any) -> dict[str, Any]:
    """Return the metadata that code needs to generate from the model's exported files without transformers."""
    own = {key: value for key, value in model.generation_config.to_dict().items() if value is not None}
    config = model.config.to_dict() | own
    if is_encoder_decoder(model):
        return {"decoding": asdict(Decoding.of(config))}
    positions = rotary_switch(model) or getattr(model.config, "max_position_embeddings", None)
    return {"end_tokens": end_tokens(config), "max_positions": positions}


def rotary_switch(model: Any) -> int | None:
    """Return the length beyond which a LongRoPE model, such as Phi-3, changes its rotary frequencies, or None.

    Keys that were cached before that length are wrong after it.
    """
    rope = getattr(model.config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
