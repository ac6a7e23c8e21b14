"""Distiller's quantizers, as the keys of `fake_quantize` and `quantize`."""

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from compress.distiller.arguments import NUMBER, Arguments, Keys, Translator, choose, unsupported
from compress.errors import InputError, under

log = logging.getLogger(__name__)
POST_TRAINING = "PostTrainLinearQuantizer"
# Signed and unsigned integers stand for the same values, and the export's target chooses between them.
_MODES = {
    "SYMMETRIC": "symmetric",
    "SYMMETRIC_RESTRICTED": "restricted",
    "ASYMMETRIC_UNSIGNED": "asymmetric",
    "ASYMMETRIC_SIGNED": "asymmetric",
}
_CLIPS = {"NONE": "minmax", "AVG": "average", "N_STD": "std", "GAUSS": "gauss", "LAPLACE": "laplace"}
_BITS = {"bits_weights": "weight_bits", "bits_activations": "activation_bits", "bits_bias": "bias_bits"}


def _grids(args: Arguments, inherited: Keys) -> Keys:
    if (mode := args.take("mode", (dict, str), None)) is None:
        return {key: inherited.get(key, "symmetric") for key in ("weight_grid", "activation_grid")}
    with under("mode"):
        both = Arguments(mode if isinstance(mode, dict) else {"weights": mode, "activations": mode})
        grids = {"weight_grid": both.choice("weights", _MODES), "activation_grid": both.choice("activations", _MODES)}
        both.finish()
    return grids


def _rules(args: Arguments, read: Callable[[Arguments], Keys]) -> list[Keys]:
    rules = []
    for pattern, settings in args.take("overrides", dict, {}).items():
        with under("overrides", pattern):
            inner = Arguments(settings)
            rules.append({"match": re.sub(r"(^\^?|\.)module\\?\.", r"\1", str(pattern), count=1)} | read(inner))
            inner.finish()
    return rules


def _training(method: str, args: Arguments) -> list[Keys]:
    defaults = {"weight_bits": 32, "activation_bits": 32, "bias_bits": 32 if method == "linear" else None}
    bits = {ours: args.bits(theirs, defaults[ours]) for theirs, ours in _BITS.items()}
    keys: Keys = {"method": method, **bits}
    if method == "pact":
        keys["clip_init"] = args.take("act_clip_init_val", NUMBER, 8.0)
        keys["clip_decay"] = args.take("act_clip_decay", NUMBER, None)
    if method == "linear":
        keys |= _grids(args, {}) | {"ema_decay": args.take("ema_decay", NUMBER, 0.999)}
        keys["per_channel"] = args.take("per_channel_wts", bool, False)
        input_bits = args.take("num_bits_inputs", int, bits["activation_bits"])
        keys["input_bits"] = input_bits if args.take("quantize_inputs", bool, True) else None
    rules = _rules(args, lambda inner: {ours: inner.bits(theirs, bits[ours]) for theirs, ours in _BITS.items()})
    return [keys | {"rules": rules}]


def _byte_or_float(args: Arguments, key: str, default: int | None) -> int | None:
    if (bits := args.bits(key, default)) is not None and bits > 8:
        log.warning(f"{key} is {bits}, but integers have at most 8 bits here, so these values stay in float.")
        return None
    return bits


def _activation(args: Arguments, inherited: Keys) -> Keys:
    clip = args.take("clip_acts", str, None)
    return {
        "bits": _byte_or_float(args, "bits_activations", inherited["bits"]),
        "grid": _grids(args, {"activation_grid": inherited["grid"]})["activation_grid"],
        "clip": inherited["clip"] if clip is None else choose(clip, _CLIPS, "clip_acts"),
        "n_stds": args.take("clip_n_stds", NUMBER, inherited["n_stds"]),
        "half_range": args.take("clip_half_range", bool, inherited["half_range"]),
    }


def _layer(args: Arguments, inherited: Keys, bits_key: str) -> Keys:
    keys = {
        "weight_bits": _byte_or_float(args, bits_key, inherited["weight_bits"]),
        "weight_grid": _grids(args, inherited)["weight_grid"],
        "per_channel": args.take("per_channel_wts", bool, inherited["per_channel"]),
        "output": _activation(args, inherited["output"]),
        "float": args.take("fpq_module", int, inherited["float"]),
    }
    return keys | {"float": True} if args.take("fp16", bool, False) else keys


def _override(defaults: Keys, args: Arguments) -> Keys:
    keys = _layer(args, defaults, "bits_weights")
    # These two are accepted and ignored. Our placement of quantizers decides whether integers are simulated, and
    # which of two layers rounds the value between them.
    args.take("fake", bool, False), args.take("quantize_inputs", bool, True)
    args.refuse("bits_bias", 32, "Biases have 32 bits.")
    for index, settings in args.take("input_overrides", dict, {}).items():
        with under("input_overrides", index):
            inner = Arguments(settings)
            if not inner.take("from_output", bool, False):
                own = _activation(inner, keys["output"])
                if str(index) == "0":
                    keys["input"] = own
                else:
                    log.warning(
                        f"The override of input {index} has no effect: that input keeps the quantization of the module "
                        f"before it."
                    )
            inner.finish()
    return keys


def _as_rule(keys: Keys) -> Keys:
    if keys["float"]:
        return {"match": keys["match"]}
    floats = ["float", *(side for side in ("input", "output") if side in keys and keys[side]["bits"] is None)]
    return {key: value for key, value in keys.items() if key not in floats}


def _post_training(args: Arguments) -> list[Keys]:
    output = {"bits": 8, "grid": "symmetric", "clip": "minmax", "n_stds": None, "half_range": False}
    defaults = _layer(
        args, {"weight_bits": 8, "per_channel": False, "output": output, "float": None}, "bits_parameters"
    )
    args.refuse("bits_accum", 32, "Integer kernels accumulate in 32 bits, so write 32.")
    args.refuse("scale_approx_mult_bits", None, "ONNX stores scales as floats, so remove it.")
    args.refuse("also_clip_weights", False, "Weights keep their whole range, so remove it.")
    # Inputs always fall back on the output's settings, and the float weights are always kept.
    args.take("inputs_quant_auto_fallback", bool, True), args.take("save_fp_weights", bool, False)
    rules = [*_rules(args, partial(_override, defaults)), {"match": ".*"} | defaults]
    plain = {"method": "ptq", "equalize": False, "rounding": "nearest", "bias_correction": False}
    return [plain | {"statistics": args.take("model_activation_stats", str, None), "rules": list(map(_as_rule, rules))}]


def find_statistics(written: str | None, folder: Path) -> str | None:
    """Return the absolute path of the activation statistics file, or None if the schedule names none.

    As in Distiller, the path is relative to the working folder. The schedule's `folder` and its parent are tried next.
    """
    if written is None:
        log.warning("There is no model_activation_stats, so fixed ranges are measured instead of dynamic ones.")
        return None
    path = Path(written).expanduser()
    for candidate in (path, folder / path, folder / path.name, folder.parent / path.name):
        if candidate.is_file():
            if candidate is not path:
                log.warning(f"{written} is not in the working folder, so {candidate} is used.")
            return str(candidate.resolve())
    message = f"{written} does not exist, counted from the working folder. Fix the path, or write null to measure them."
    raise InputError(message, ("model_activation_stats",))


QUANTIZERS: dict[str, Translator] = {
    "DorefaQuantizer": partial(_training, "dorefa"),
    "PACTQuantizer": partial(_training, "pact"),
    "WRPNQuantizer": partial(_training, "wrpn"),
    "QuantAwareTrainRangeLinearQuantizer": partial(_training, "linear"),
    "NCFQuantAwareTrainQuantizer": unsupported(
        "Use QuantAwareTrainRangeLinearQuantizer, which rounds the same weights."
    ),
    POST_TRAINING: _post_training,
}
