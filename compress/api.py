"""The public functions."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from compress.calibration.spool import Spool
from compress.config.answer import answer_overrides, parse_answer
from compress.config.exporting import ExportSettings, timing_overrides
from compress.config.hub import trusting
from compress.config.models import is_onnx_file
from compress.config.pruning import PruneSettings
from compress.config.quantization import QuantizeSettings
from compress.config.schedule import PolicySpec
from compress.config.sources import RecipeSource
from compress.config.times import Timeline, Window
from compress.core.generators import generates, is_encoder_decoder
from compress.core.inputs import Inputs, as_float32, cloned
from compress.core.modules import broadcast_among_ranks, unwrap
from compress.core.samples import Loss, Samples
from compress.core.state import is_quantized, state_of
from compress.errors import CompressError, InputError
from compress.exporting.exporter import deployable, write_checked
from compress.generation.teacher_forcing import with_decoder_inputs
from compress.importing.importer import import_onnx
from compress.pipeline import launch
from compress.pipeline.folder import new_folder
from compress.pipeline.recipes import load_recipe
from compress.pipeline.stored import checkpoint_path
from compress.pruning.thinning import thin_model
from compress.quantization.fidelity import warning_of_damage
from compress.scheduling.policies import PolicyFactory
from compress.scheduling.scheduler import PolicyScheduler
from compress.training import checkpoint

log = logging.getLogger(__name__)


def run(
    recipe: RecipeSource,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Run a recipe (a path, a built-in recipe's name or a mapping), and return the content of `report.json`."""
    with trusting(trust_code):
        return launch.start(load_recipe(recipe, (overrides or {}).items()), None if out is None else Path(out))[1]


class _Default(float):
    """Marks a default value, so that an omitted argument can be told from the same value passed explicitly."""


def optimize(
    model: nn.Module | str | Path,
    data: Any,
    validation: Any = None,
    max_drop: float | None = _Default(1),
    speedup: float | None = None,
    max_bytes: int | None = None,
    seconds: float = 600,
    out: str | Path | None = None,
    *,
    answer: str | Mapping[str, Any] | None = None,
    batch: int | None = None,
    threads: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Search for the fastest ONNX file within `max_drop`, and return the content of `report.json`.

    With `speedup` or `max_bytes`, search instead for the most accurate file that meets them.

    `model` is a module, which is not modified, or any model that the `optimize` command accepts. `data` is an iterable
    of batches, a torch dataset, or any data that the command accepts. `answer` says what the outputs mean, if the model
    doesn't declare that. Latency is measured at batch size `batch` with `threads` threads.
    """
    from compress.optimizing.defaults import Request, recipe_for
    from compress.optimizing.goal import Goal
    from compress.optimizing.search import search_recipe

    started, own = time.monotonic(), unwrap(model) if isinstance(model, nn.Module) else None
    amounts = {"speedup": speedup, "max_bytes": max_bytes, "seconds": seconds, "batch": batch, "threads": threads}
    for name, value in amounts.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"must be above 0, but is {value}.", (name,))
    if not isinstance(data, str | Path):
        if own is None and is_onnx_file(str(model)):  # The batches are arranged to fit its inputs.
            own = import_onnx(Path(str(model)).expanduser())
        data = {"train": data} | ({} if validation is None else {"validation": validation})
    elif validation is not None:
        raise InputError("data that is named has its own splits. Put the validation data beside it.", ("validation",))
    settings = [*answer_overrides(answer), *timing_overrides(batch, threads), *(overrides or {}).items()]
    named = str(data) if isinstance(data, Path) else data
    request = Request(str(model) if own is None else own, named, overrides=settings, trust_code=trust_code)
    folder = Path(out).expanduser() if out else new_folder("optimize")
    goal = Goal(
        None if isinstance(max_drop, _Default) else max_drop, {"bytes": max_bytes} if max_bytes else {}, speedup
    )
    with trusting(trust_code):
        loaded, like = recipe_for(request, folder, seconds)
        outcome = search_recipe(loaded, folder, goal, seconds, time.monotonic() - started, like)
    if outcome.report is None:
        raise CompressError(f"{outcome.failure}\n{outcome.table}")
    return outcome.report


def load(path: str | Path, model: nn.Module | None = None, trust_code: bool = False) -> nn.Module:
    """Return the model of a checkpoint, a run or an ONNX file, in evaluation mode.

    If a checkpoint's model is defined by user code, pass a new instance as `model`, or set `trust_code`.
    """
    if is_onnx_file(str(path)):
        if model is not None:
            raise InputError("an ONNX file holds its whole model. Leave this argument out.", ("model",))
        return import_onnx(Path(path).expanduser())
    stored = checkpoint.read(checkpoint_path(Path(path).expanduser()))
    return checkpoint.rebuild(stored, None if model is None else unwrap(model), trust_code)


def save(model: nn.Module, example: Inputs, path: str | Path) -> None:
    """Save your own pruned, thinned or quantized model. Restore it with `load(path, model=a_new_instance)`."""
    model = unwrap(model)
    header = {
        "model": checkpoint.describe_model(model),
        "recipe": None,
        "metadata": {},
        "input": checkpoint.describe_input(model, _checked(model, example)),
    }
    checkpoint.write(Path(path).expanduser(), header | checkpoint.snapshot_of(model))


def prune(
    model: nn.Module,
    example: Inputs | None = None,
    *,
    data: Iterable[Any] | None = None,
    loss: Loss | None = None,
    seed: int = 0,
    answer: str | Mapping[str, Any] | None = None,
    **keys: Any,
) -> nn.Module:
    """Prune by masking weights in place. `keys` are the settings of the `prune` policy.

    The masks stay in force through later optimizer steps. Data-dependent criteria need `data`, an iterable of (inputs,
    targets), and `taylor` also needs `loss`. With a DDP model, every rank must make this call, and all get the masks
    computed from the first rank's data.
    """
    settings = PruneSettings.parse(keys)
    settings.refuse("in a single step. compress.Scheduler prunes gradually", "ramp")
    samples = Samples(
        unwrap(model),
        example,
        _repeatable(data, settings.score_batches if settings.reconstructs else settings.batches),
        loss,
        broadcast_among_ranks(model),
        declared=parse_answer(answer),
    )
    policy = PolicyFactory(samples, seed=seed).build(PolicySpec(prune=settings), Window())
    policy.update(0)
    for name, reason in policy.plan.pinned.items():
        log.log(logging.WARNING if settings.targets else logging.INFO, f"{name} is not pruned: {reason}.")
    state_of(unwrap(model)).hold_masks()
    return model


def thin(model: nn.Module, example: Inputs) -> nn.Module:
    """Remove masked channels in place, and check that the outputs are the same. Build optimizers afterwards."""
    if is_quantized(unwrap(model)):
        raise InputError("a quantized model can't be thinned. Thin first, then quantize.")
    if not thin_model(unwrap(model), _checked(model, example)):
        log.warning("thin found no channel to remove. It removes what filter or channel pruning has masked.")
    return model


def quantize(
    model: nn.Module,
    calibration: Iterable[Any],
    *,
    target: str = "portable",
    answer: str | Mapping[str, Any] | None = None,
    **keys: Any,
) -> nn.Module:
    """Quantize a model in place. `keys` are the settings of the `quantize` policy.

    `calibration` is an iterable of input batches.
    """
    settings = QuantizeSettings.parse({"calibration_samples": sys.maxsize} | keys)
    if is_encoder_decoder(unwrap(model)):
        items = [calibration] if isinstance(calibration, Tensor | Mapping) else calibration
        calibration = (with_decoder_inputs(unwrap(model), item) for item in items)
    samples = Samples(unwrap(model), data=_repeatable(calibration), declared=parse_answer(answer))
    samples.broadcast, target = broadcast_among_ranks(model), ExportSettings.parse({"target": target}).target
    policy = PolicyFactory(samples, target=target).build(PolicySpec(quantize=settings), Window())
    scheduler = PolicyScheduler([policy], samples, Timeline(0, 1))
    with warning_of_damage(samples):
        scheduler.begin_step()
        scheduler.finish()
    return model


def export(
    model: nn.Module,
    example: Inputs,
    path: str | Path,
    *,
    metadata: Mapping[str, Any] | None = None,
    data: Iterable[Any] | None = None,
    **keys: Any,
) -> Path:
    """Write an ONNX file to `path`, once it has been checked against the model.

    `keys` are the settings of the `export` block. With `precision="float16"`, the example and the batches of `data` are
    used to find the operators that would overflow.
    """
    model, example, path = unwrap(model), as_float32(_checked(model, example)), Path(path).expanduser()
    placement = state_of(model).placement
    settings = ExportSettings.parse(({"target": placement["target"]} if placement else {}) | keys)
    if data is not None and settings.precision != "float16":
        raise InputError('is read only with precision="float16". Remove it.', ("data",))
    calibration = () if data is None else Samples(model, example, _repeatable(data)).inputs()
    if settings.cache is None and generates(model):
        log.warning("The file has no KV cache, so it suits scoring a text. To generate, export it with cache=True.")
    write_checked(deployable(model, example), example, path, settings, metadata or {}, calibration=calibration)
    return path


def _checked(model: nn.Module, example: Inputs) -> Inputs:
    return Samples(unwrap(model), example).example()


def _repeatable(data: Iterable[Any] | None, limit: int | None = None) -> Callable[[], Iterable[Any]] | None:
    """Return a function that gives the data anew on each call, or None if there is no data.

    An iterator can be read only once, so its first `limit` items are spooled to disk, which keeps memory use flat.
    """
    if isinstance(data, Iterator):
        spool = Spool(0)
        kept = [spool.keep(cloned(item)) for item in islice(data, limit)]
        return lambda: (load() for load in kept)
    batches = [data] if isinstance(data, Tensor | Mapping) else data
    return None if batches is None else lambda: batches
