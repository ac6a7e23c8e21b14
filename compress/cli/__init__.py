"""The command line. Each verb is a module with `configure(parser)` and `main(args)`, which imports torch late."""

import argparse
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module

from compress.errors import CompressError, InputError, first_line, suggest
from compress.training.distributed.environment import is_follower, run_workers, worker_count

VERBS = {
    "init": "write a starting recipe and schedule for your model and data",
    "summary": "show a model's layers: shape, parameters, sparsity, MACs",
    "evaluate": "measure a checkpoint or an ONNX file",
    "export": "write a checked ONNX file from a run or a checkpoint",
    "sensitivity": "measure the metric against sparsity, layer by layer",
    "search": "find and run a schedule that meets a budget",
    "profile": "show where a training step's time and memory go",
    "compare": "set several runs side by side",
    "convert": "rewrite a Distiller schedule as one of ours",
    "distiller": "run the flags of Distiller's compress_classifier.py as a recipe",
    "encode": "compress a picture into a .siren file",
    "decode": "turn a .siren file back into a picture",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    with _terminal():
        try:
            return _dispatch(arguments)
        except CompressError as error:
            if not is_follower() or error.exit_status == 1:  # the first worker reports what all of them meet
                print(error if error.exit_status == 130 else f"error: {error}", file=sys.stderr)
            return error.exit_status
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)
            return 130
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError) and not any(
                s in str(error) for s in ("out of memory", "can't allocate memory")
            ):
                raise
            fixes = (
                "In a recipe, raise train.accumulate, set train.activation_checkpointing, or use train.precision: bf16."
            )
            print(f"error: out of memory ({first_line(error)[:160]}). {fixes}", file=sys.stderr)
            return 1


def _dispatch(arguments: list[str]) -> int:
    verb = arguments[0] if arguments and not arguments[0].startswith("-") else None
    if verb is not None and verb not in VERBS:
        raise InputError(f"'{verb}' is not a verb. {suggest(verb, VERBS)} To run a recipe, write --recipe {verb}")
    module = import_module(f"compress.cli.{verb or 'run'}")
    parser = argparse.ArgumentParser(
        prog=f"nncompress {verb or ''}".strip(),
        description=module.__doc__,
        epilog=None
        if verb
        else "verbs, each with its own --help:\n" + "\n".join(f"  {name:13}{text}" for name, text in VERBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.configure(parser)
    args = parser.parse_args(arguments[1:] if verb else arguments)
    if worker_count() > 1 and not hasattr(args, "processes"):
        raise InputError(f"`{verb}` runs in one process. Start it without torchrun.")
    if (workers := getattr(args, "processes", 1)) > 1 and worker_count() == 1:
        return run_workers(workers, arguments)
    if workers not in (1, worker_count()):
        raise InputError(f"--workers is {workers}, but torchrun has started {worker_count()}. Leave it out.")
    with redirect_stdout(io.StringIO()) if is_follower() else nullcontext():
        status: int | None = module.main(args)
    return status or 0


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        erase_bar = "\r\033[K" if sys.stderr.isatty() else ""
        print(f"{erase_bar}{'warning: ' * (record.levelno >= logging.WARNING)}{record.getMessage()}", file=sys.stderr)


@contextmanager
def _terminal() -> Iterator[None]:
    """Progress goes to stderr, results to stdout, and SIGTERM means what Ctrl-C does."""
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
