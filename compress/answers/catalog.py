"""Building an answer from the name of its kind."""

from importlib import import_module

from compress.config.answer import KINDS
from compress.core.answer import Answer, AnswerContext


def answer_class(kind: str) -> type[Answer]:
    module, _, attribute = KINDS[kind].implementation.partition(":")
    found: type[Answer] = getattr(import_module(f"compress.answers.{module}"), attribute)
    return found


def build_answer(kind: str, context: AnswerContext) -> Answer:
    return answer_class(kind)(context)
