"""Building an answer from the name of its kind."""

from importlib import import_module

from compress.config.answer import KINDS
from compress.core.answer import Answer, AnswerContext

_REQUIRED_METHODS = (
    *("measure", "metrics", "imitation_loss", "fisher_projection"),
    *("compare", "agreement", "estimate_drop", "show_change"),
)


def answer_class(kind: str) -> type[Answer]:
    module, _, attribute = KINDS[kind].implementation.partition(":")
    found: type[Answer] = getattr(import_module(f"compress.answers.{module}"), attribute)
    if missing := _missing_parts(found, kind):
        raise TypeError(f"{attribute} is not a complete kind of answer: it lacks {', '.join(missing)}.")
    return found


def _missing_parts(found: type[Answer], kind: str) -> list[str]:
    """Return what a new kind has left out, which would otherwise show only at the end of a run."""
    required = (*_REQUIRED_METHODS, "loss") if found.learns_from_targets else _REQUIRED_METHODS
    missing = [name for name in required if getattr(found, name) is getattr(Answer, name)]
    return missing if getattr(found, "kind", None) == kind else [*missing, f'kind = "{kind}"']


def build_answer(kind: str, context: AnswerContext) -> Answer:
    return answer_class(kind)(context)
