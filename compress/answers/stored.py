"""Rebuilding a stored model's answer from its metadata, as far as the usage code needs it."""

from collections.abc import Mapping
from typing import Any

from compress.answers.catalog import build_answer
from compress.answers.picture import Picture
from compress.answers.pooling import Pooling
from compress.answers.sentence_modules import SentenceModules
from compress.config.answer import KINDS
from compress.core.answer import Answer, AnswerContext
from compress.generation.decoding import Decoding


def stored_answer(metadata: Mapping[str, Any], text_files: Mapping[str, bytes]) -> Answer:
    """Build the answer that the metadata describes.

    Metadata of earlier releases names no kind, so the kind is then inferred from the pooling or the labels.
    """
    context = AnswerContext(
        metadata.get("answer_output"),
        metadata.get("answer_axis", 1),
        metadata.get("answer_probabilities", False),
        metadata.get("labels"),
        allows_no_answer=metadata.get("answer_may_be_empty", False),
        decode=metadata.get("answer_decode"),
        channels_last=metadata.get("layout") == "nhwc",
    )
    if "decoding" in metadata:
        context.decoding = Decoding(**metadata["decoding"])
    if modes := metadata.get("pooling"):
        modules = SentenceModules.among(text_files)
        steps, skipped = modules.steps() if modules else [], metadata.get("pooling_skips", 0)
        context.pooling = Pooling([modes] if isinstance(modes, str) else modes, steps, skipped)
    kind = metadata.get("answer") or ("embedding" if modes else "class" if context.labels else "values")
    answer = build_answer(kind if kind in KINDS else "values", context)
    if isinstance(answer, Picture) and "answer_range" in metadata:
        answer.black, answer.white = metadata["answer_range"]
    return answer
