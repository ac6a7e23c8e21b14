"""How a target is approached, as `progress` goes from 0 to 1."""

_EXPONENTS = {"linear": 1, "cubic": 3}


def ramp_value(ramp: str, initial: float, final: float, progress: float) -> float:
    """With exponent 3 this is AGP, from "To prune, or not to prune" (Zhu and Gupta 2017)."""
    if ramp == "one_shot":
        return final
    return final + (initial - final) * (1 - progress) ** _EXPONENTS[ramp]
