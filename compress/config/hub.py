"""Loading from Hugging Face's hub or a saved folder, whose own code runs only where the user has allowed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from compress.config.spelling import option
from compress.errors import InputError, first_line, import_extra

TRUSTED = ContextVar("trusted", default=False)


@contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """Allow a model's own code to run in this context, if `trust_code` is true or an outer context allows it."""
    token = TRUSTED.set(trust_code or TRUSTED.get())
    try:
        yield
    finally:
        TRUSTED.reset(token)


@contextmanager
def loading(name: str) -> Iterator[Any]:
    """Yield the transformers module with its warnings and progress bars off, and turn errors into InputErrors."""
    transformers = import_extra("transformers", "transformers")
    verbosity, had_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # the hub, the formats and each model have their own errors
        if "trust_remote_code" in str(error):
            trust = option("trust_code")
            message = f"{name} has code of its own, and loading would run it. If you trust it, pass {trust}."
            raise InputError(message) from None
        if refusal := _refusal(error, name):
            raise InputError(refusal) from None
        fix = "Check the name and the network, or give a folder that save_pretrained has written."
        raise InputError(f"cannot load {name} ({first_line(error)[:200]}). {fix}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()


def _refusal(error: BaseException | None, name: str) -> str | None:
    """Return a short message if the model is gated, missing or unreachable on the hub, and otherwise None.

    It searches the chain of causes, because transformers wraps the hub's errors in long ones.
    """
    causes = set()
    while error is not None:
        causes.add(type(error).__name__)
        error = error.__cause__ or error.__context__
    if "GatedRepoError" in causes:
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, and run `hf auth login`."
    missing = f"there is no file or folder {name}, and"
    if "RepositoryNotFoundError" in causes:
        fix = "Check the spelling or, for a private model, run `hf auth login`."
        return f"{missing} no such model on Hugging Face. {fix}"
    if "LocalEntryNotFoundError" in causes:
        return f"{missing} Hugging Face did not give a model of that name. Check the spelling and the network."
    return None


def from_hub(auto_class: str, name: str, **keys: Any) -> Any:
    with loading(name) as transformers:
        return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=TRUSTED.get(), **keys)
