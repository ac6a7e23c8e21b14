"""Distiller's pruners, regularizers and thinning extensions, as the keys of `mask`, `penalize` and `shrink`."""

from collections.abc import Callable
from functools import partial

from compress.distiller.architectures import PREPROCESSING
from compress.distiller.arguments import NUMBER, Arguments, Keys, Translator, choose, tensor_name, unsupported
from compress.errors import InputError, under

# `Rows` means a linear layer's inputs in a ranked pruner, but its outputs in a regularizer.
_RANKED_GROUPS = {"Filters": "filter", "3D": "filter", "Channels": "channel", "Rows": "channel", "Blocks": "block"}
_GROUPS = {
    "2D": "kernel",
    "Filters": "filter",
    "3D": "filter",
    "Channels": "channel",
    "4D": "tensor",
    "Rows": "filter",
    "Cols": "channel",
}
_STATISTICS = {"Mean_Abs": "l1", "Max": "max"}
_INPUT_SHAPES = {name: [data["channels"], *data["size"]] for name, data in PREPROCESSING.items()}
_SIDES = {"remove_filters": ["filters"], "remove_channels": ["channels"], "contract_model": ["filters", "channels"]}
_POLICY_FLAGS = {
    "mask_on_forward_only": "forward_only",
    "use_double_copies": "dense_copy",
    "mask_gradients": "mask_gradients",
    "keep_mask": "keep",
    "discard_masks_at_minibatch_end": "discard",
    "skip_first_minibatch": "skip_first",
    "fold_batchnorm": "fold_norms",
}


def _gradual(args: Arguments) -> Keys:
    initial, final = args.take("initial_sparsity", NUMBER), args.take("final_sparsity", NUMBER)
    return {"initial_sparsity": initial, "tensors": dict.fromkeys(args.weights(), final)}


def _fixed(args: Arguments) -> Keys:
    return {"tensors": dict.fromkeys(args.weights(), args.take("desired_sparsity", NUMBER))}


def _random_level(args: Arguments) -> Keys:
    if len(bounds := args.take("sparsity_range", list)) != 2:
        raise InputError("give the lowest and the highest sparsity, as in [0.1, 0.2].", ("sparsity_range",))
    return {"tensors": dict.fromkeys(args.weights(), bounds[0]), "random_up_to": bounds[1]}


def _ranked(criterion: str, amounts: Callable[[Arguments], Keys], args: Arguments) -> list[Keys]:
    keys = {"group": args.choice("group_type", _RANKED_GROUPS), "criterion": criterion} | amounts(args)
    if args.take("group_dependency", str, None):
        keys["leader"] = args.choice("group_dependency", {"Leader": True})
    if criterion in ("l1", "l2"):
        extra = args.take("kwargs", dict, {})
        with under("kwargs"):
            inner = Arguments(extra)
            if keys["group"] == "block":
                if len(shape := inner.take("block_shape", list)) != 4 or shape[2:] != [1, 1]:
                    raise InputError("must be [repetitions, depth, 1, 1].", ("block_shape",))
                keys["block"] = shape[:2]
            inner.finish()
        if amounts is _fixed:
            keys |= {"noise": args.take("noise", NUMBER, 0.0), "round_to": args.take("group_size", int, 1)}
    return [keys]


def _splicing(args: Arguments) -> list[Keys]:
    band = [args.take("low_thresh_mult", NUMBER), args.take("hi_thresh_mult", NUMBER)]
    growth = args.take("sensitivity_multiplier", NUMBER, 0.0)
    return [{"method": "splice", "band": band, "growth": growth, "tensors": args.by_tensor("sensitivities")}]


def _baidu(args: Arguments) -> list[Keys]:
    ramp = {"knee": args.take("ramp_epoch_offset", int), "slope": args.take("ramp_slope_mult", NUMBER)}
    return [{"method": "two_slope", **ramp, "tensors": dict.fromkeys(args.weights(), args.take("q", NUMBER))}]


def _magnitude(args: Arguments) -> list[Keys]:
    if "*" not in (thresholds := args.by_tensor("thresholds")):
        raise InputError("needs the key '*', the threshold of all other parameters.", ("thresholds",))
    return [{"method": "threshold", "tensors": thresholds}]


def _regimes(args: Arguments) -> dict[tuple[str, ...], Keys]:
    """Parse `reg_regims` into {group types: {tensor name: strength}}."""
    regimes: dict[tuple[str, ...], Keys] = {}
    for name, regime in args.take("reg_regims", dict).items():
        if not isinstance(regime, list) or len(regime) != 2:
            raise InputError("give a strength and a group, as in [0.001, Channels].", ("reg_regims", name))
        groups = tuple(choose(part, _GROUPS, "reg_regims", name) for part in str(regime[1]).split("+"))
        regimes.setdefault(groups, {})[tensor_name(name)] = regime[0]
    return regimes


def _structure(args: Arguments) -> list[Keys]:
    criterion, regimes = args.choice("threshold_criteria", _STATISTICS), _regimes(args)
    if any(len(groups) > 1 for groups in regimes):
        raise InputError("a pruner takes one group for each tensor, not a sum. Choose one.", ("reg_regims",))
    return [
        {"method": "threshold", "group": groups[0], "criterion": criterion, "tensors": tensors}
        for groups, tensors in regimes.items()
    ]


_RANKED = {
    "L1RankedStructureParameterPruner": "l1",
    "L2RankedStructureParameterPruner": "l2",
    "ActivationAPoZRankedFilterPruner": "apoz",
    "ActivationMeanRankedFilterPruner": "activation",
    "GradientRankedFilterPruner": "gradient",
    "RandomRankedFilterPruner": "random",
    "BernoulliFilterPruner": "bernoulli",
}
PRUNERS: dict[str, Translator] = {
    "AutomatedGradualPruner": lambda args: [_gradual(args)],
    "SensitivityPruner": lambda args: [{"method": "deviation", "tensors": args.by_tensor("sensitivities")}],
    "SplicingPruner": _splicing,
    "BaiduRNNPruner": _baidu,
    "SparsityLevelParameterPruner": lambda args: [{"tensors": args.by_tensor("levels")}],
    "MagnitudeParameterPruner": _magnitude,
    "StructureParameterPruner": _structure,
    "RandomLevelStructureParameterPruner": partial(_ranked, "l1", _random_level),
    "FMReconstructionChannelPruner": unsupported(
        "Use L1RankedStructureParameterPruner with group_type: Channels, and fine-tune."
    ),
    **{name: partial(_ranked, criterion, _fixed) for name, criterion in _RANKED.items()},
    **{f"{name}_AGP": partial(_ranked, criterion, _gradual) for name, criterion in _RANKED.items()},
}


def with_pruner_args(keys: Keys, args: Arguments) -> Keys:
    """Return a pruner's settings, updated with the `args` of the policy that uses it."""
    flags: Keys = {ours: True for theirs, ours in _POLICY_FLAGS.items() if args.take(theirs, bool, False)}
    if steps := args.take("mini_batch_pruning_frequency", int, 0):
        flags["refresh_steps"] = steps
    if args.take("levels", dict, None):
        if keys.keys() - {"tensors", "name"}:
            raise InputError("only a SparsityLevelParameterPruner has levels to replace. Remove this.", ("levels",))
        flags["tensors"] = args.by_tensor("levels")
    return keys | flags


def _l1(args: Arguments) -> list[Keys]:
    zero_by = {"zero_by": "max"} if args.take("threshold_criteria", object, None) is not None else {}
    return [{"method": "l1", **zero_by, "tensors": args.by_tensor("reg_regims")}]


def _grouped(method: str, args: Arguments) -> list[Keys]:
    keys: Keys = {"method": method}
    if method == "group_lasso" and args.take("threshold_criteria", str, None):
        keys["zero_by"] = args.choice("threshold_criteria", _STATISTICS)
    return [keys | {"groups": list(groups), "tensors": tensors} for groups, tensors in _regimes(args).items()]


REGULARIZERS: dict[str, Translator] = {
    "L1Regularizer": _l1,
    "GroupLassoRegularizer": partial(_grouped, "group_lasso"),
    "GroupVarianceRegularizer": partial(_grouped, "group_variance"),
}


def with_regularizer_args(keys: Keys, args: Arguments) -> Keys:
    """Return a regularizer's settings, updated with the `args` of the policy that uses it."""
    # Without a threshold there is no mask to keep.
    return keys | {"keep": True} if args.take("keep_mask", bool, False) and "zero_by" in keys else keys


def _remover(args: Arguments) -> list[Keys]:
    args.take("arch", str, None)
    return [{"remove": args.choice("thinning_func_str", _SIDES), "input_shape": args.choice("dataset", _INPUT_SHAPES)}]


EXTENSIONS: dict[str, Translator] = dict.fromkeys(("FilterRemover", "ChannelRemover", "StructureRemover"), _remover)
