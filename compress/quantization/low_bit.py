"""The `fake_quantize` policy. It hooks into modules, so it needs no graph and works on any model."""

from torch import nn

from compress.config.quantization import FakeQuantizeSettings
from compress.core.layers import plain_type_of
from compress.core.modules import device_of
from compress.core.state import Placement, state_of
from compress.errors import InputError
from compress.quantization.quantized import Quantizers
from compress.quantization.rounders import ActivationRounder, WeightRounder
from compress.quantization.rules import require_matches, rule_for

_INPUT = ":input"


def _is_rounded(module: nn.Module) -> bool:
    layer = plain_type_of(module)
    return (
        layer is not None
        and bool(layer.functions)
        and layer.kind in ("conv", "linear", "embedding")
        and type(module) in layer.modules
    )


def place_rounders(model: nn.Module, settings: FakeQuantizeSettings, target: str) -> Placement:
    modules = dict(model.named_modules())
    require_matches(settings.rules, modules)
    layers, activations = {}, {_INPUT: settings.input_bits} if settings.input_bits else {}
    for name, module in modules.items():
        rule = rule_for(settings.rules, [name]) or settings
        if _is_rounded(module) and (rule.weight_bits or rule.bias_bits):
            levels = 2 ** (rule.weight_bits or 32) - 1
            entry = {"weight": f"{name}.weight".lstrip("."), "grid": [-levels, levels, True]}
            layers[name] = entry | {"bits": rule.weight_bits, "bias_bits": rule.bias_bits}
        elif type(module) is nn.ReLU and rule.activation_bits:
            activations[name] = rule.activation_bits
    if not (layers or activations):
        raise InputError("every module stays in float. Give bits for weights or activations.")
    method = settings.model_dump(
        include={"method", "clip_init", "weight_grid", "activation_grid", "per_channel", "ema_decay"}
    )
    return {"target": target, "method": method, "layers": layers, "activations": activations}


def insert_rounders(model: nn.Module, placement: Placement) -> None:
    modules, quantizers = dict(model.named_modules()), Quantizers(placement)
    if missing := [
        name for name in (*placement["layers"], *placement["activations"]) if name not in (*modules, _INPUT)
    ]:
        raise InputError(f"the model's code has changed since it was quantized: it no longer has '{missing[0]}'.")
    for name, entry in placement["layers"].items():
        rounder = WeightRounder(model, name, entry, placement["method"])
        quantizers.layers.append(rounder)
        state_of(model).replace_forward(modules[name], rounder.run)
    for name, bits in placement["activations"].items():
        activation = ActivationRounder(name, bits, placement["method"])
        quantizers.activations.append(activation)
        if name == _INPUT:
            state_of(model).hooks.append(model.register_forward_pre_hook(activation.before))
        else:
            state_of(model).hooks.append(modules[name].register_forward_hook(activation.after))
    state_of(model).attach_quantizers(quantizers.to(device_of(model)), placement)
