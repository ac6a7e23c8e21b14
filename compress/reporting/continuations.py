"""Sample text that a language model's baseline and compressed files generate from the same prompts."""

from typing import Any

import torch

from compress.exporting.cached_files import DecoderFile
from compress.generation.decoding import Decoding, greedy
from compress.tasks.task import Task

_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 32, 40


def describe_continuations(task: Task, baseline: DecoderFile, compressed: DecoderFile) -> list[dict[str, Any]]:
    """Continue the starts of a few test texts greedily. A chat is continued from where its last reply begins."""
    tokenizer, rows = task.data.tokenizer, []
    decode, limit = tokenizer.decode if tokenizer else str, task.settings.max_length or 0
    for position in range(min(_PROMPTS, task.size_of("test"))):
        inputs = next(task.data.load("test", [(torch.tensor([position]), None)], task.seed))[0]
        tokens = (inputs if isinstance(inputs, torch.Tensor) else inputs["input_ids"])[0].tolist()
        prompt = _up_to_reply(tokens, tokenizer) or tokens[: max(1, min(_PROMPT_TOKENS, len(tokens) // 2))]
        rules = Decoding(
            [*prompt], baseline.metadata("end_tokens"), min(len(prompt) + _NEW_TOKENS, limit or len(tokens))
        )
        files = {"baseline": baseline, "compressed": compressed}
        texts = {side: decode(greedy(file.steppers({})(), rules)[len(prompt) :]) for side, file in files.items()}
        rows.append({"prompt": decode(prompt)} | texts)
    return rows


def _up_to_reply(tokens: list[int], tokenizer: Any) -> list[int] | None:
    """Return a chat's tokens up to and including its last generation prompt, or None if the text is not a chat."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    chat = [{"role": "user", "content": "Hi"}]
    closed, opened = (
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=n) for n in (False, True)
    )
    opening = tokenizer(opened[len(closed) :], add_special_tokens=False)["input_ids"]
    ends = [end for end in range(len(opening), len(tokens)) if tokens[end - len(opening) : end] == opening]
    return tokens[: ends[-1]] if opening and ends else None
