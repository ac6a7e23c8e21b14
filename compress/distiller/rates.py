"""Distiller's learning-rate schedulers, as the keys of `learning_rate`."""

import logging
from functools import partial

from compress.distiller.arguments import NUMBER, Arguments, Keys, Translator

log = logging.getLogger(__name__)
_FROM_TORCH = (
    "ReduceLROnPlateau",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "OneCycleLR",
    "LinearLR",
    "ConstantLR",
)


def _step(args: Arguments) -> list[Keys]:
    return [{"curve": "step", "step_size": args.take("step_size", int), "gamma": args.take("gamma", NUMBER, 0.1)}]


def _multistep(args: Arguments) -> list[Keys]:
    milestones, gamma = args.take("milestones", list), args.take("gamma", NUMBER, 0.1)
    return [{"curve": "multistep", "milestones": milestones, "gammas": [gamma] * len(milestones)}]


def _multigamma(args: Arguments) -> list[Keys]:
    milestones, gammas = args.take("milestones", list), args.take("gammas", list)
    if len(gammas) > len(milestones):
        log.warning(f"There are {len(gammas)} gammas for {len(milestones)} milestones, so the last have no effect.")
    return [{"curve": "multistep", "milestones": milestones, "gammas": gammas[: len(milestones)]}]


def _polynomial(args: Arguments) -> list[Keys]:
    return [{"curve": "polynomial", "span": args.take("T_max", int), "power": args.take("power", NUMBER)}]


def _from_torch(name: str, args: Arguments) -> list[Keys]:
    args.take("verbose", bool, False)  # it only printed the rate, and torch has dropped it
    return [{"curve": "torch", "scheduler": name, "args": {key: args.take(key, object, None) for key in args.unknown}}]


LR_SCHEDULERS: dict[str, Translator] = {
    "StepLR": _step,
    "ExponentialLR": lambda args: [{"curve": "exponential", "gamma": args.take("gamma", NUMBER)}],
    "MultiStepLR": _multistep,
    "MultiStepMultiGammaLR": _multigamma,
    "PolynomialLR": _polynomial,
    **{name: partial(_from_torch, name) for name in _FROM_TORCH},
}
