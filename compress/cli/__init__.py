"""The command line. A verb (subcommand) checks its arguments, calls the library and prints. It imports torch late."""

import gc
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout

from compress.cli.codec import decode, encode
from compress.cli.distiller import classifier, convert
from compress.cli.models import compare, evaluate, export, sensitivity, summary
from compress.cli.recipes import init, profile, run
from compress.cli.searches import optimize, search
from compress.config.hub import trusting
from compress.config.spelling import on_command_line, shell_words
from compress.errors import CompressError, InputError, first_line, suggest
from compress.training.distributed.environment import is_follower, run_workers, worker_count

_NAMED = (
    *(optimize, init, summary, evaluate, export, sensitivity, search, profile, compare),
    *(convert, classifier, encode, decode),
)
VERBS = {verb.name: verb for verb in _NAMED}
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    with _terminal(), _rare_collections(), on_command_line():
        try:
            return _dispatch(arguments)
        except CompressError as error:
            if not is_follower() or error.exit_status == 1:  # only the first worker reports shared errors
                print(error if error.exit_status == 130 else f"error: {error}", file=sys.stderr)
            return error.exit_status
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)
            return 130
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError) and not any(words in str(error) for words in _OUT_OF_MEMORY):
                raise
            fixes = (
                "In a recipe, raise train.accumulate, set train.activation_checkpointing, or use train.precision: bf16."
            )
            print(f"error: out of memory ({first_line(error)[:160]}). {fixes}", file=sys.stderr)
            return 1


def _dispatch(arguments: list[str]) -> int:
    if not arguments or (name := arguments[0]).startswith("-"):
        listing = "".join(f"\n  {verb.name:13}{verb.purpose}" for verb in VERBS.values())
        verb, args = run, run.parse(arguments, f"verbs, each with its own --help:{listing}")
    elif name in VERBS:
        verb, args = VERBS[name], VERBS[name].parse(arguments[1:])
    else:
        raise InputError(
            f"'{name}' is not a verb. {suggest(name, VERBS)} To run a recipe, write --recipe {shell_words(name)}"
        )
    if worker_count() > 1 and not hasattr(args, "processes"):
        raise InputError(f"`{verb.name}` runs in one process. Start it without torchrun.")
    if (workers := getattr(args, "processes", 1)) > 1 and worker_count() == 1:
        return run_workers(workers, arguments)
    if workers not in (1, worker_count()):
        raise InputError(f"--workers is {workers}, but torchrun has started {worker_count()}. Leave it out.")
    with (
        redirect_stdout(io.StringIO()) if is_follower() else nullcontext(),
        trusting(getattr(args, "trust_code", False)),
    ):
        return verb.action(args) or 0


class _Messages(logging.Handler):
    """A log handler that prints to stderr, and shows each warning only once.

    A command may load its data or set up its schedule several times, which would repeat the warnings.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            if record.getMessage() in self.shown:
                return
            self.shown.add(record.getMessage())
        erase_bar = "\r\033[K" if sys.stderr.isatty() else ""
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(f"{erase_bar}{prefix}{record.getMessage()}", file=sys.stderr)


@contextmanager
def _terminal() -> Iterator[None]:
    """Log progress to stderr, leaving stdout for results, and treat SIGTERM like Ctrl-C."""
    logger, handler = logging.getLogger("compress"), _Messages()
    logger.addHandler(handler)
    logger.setLevel(logging.ERROR if is_follower() else logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    is_main = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        if earlier is not None:
            signal.signal(signal.SIGTERM, earlier)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Run the garbage collector less often in this context.

    Importing torch and tracing a model create millions of objects, and by default Python collects every 700
    allocations.
    """
    earlier = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*earlier)
