"""The `fake_quantize` policy. It hooks into modules, so it needs no graph and works on any model."""

import torch
from torch import nn

from compress.config.times import Window
from compress.errors import InputError
from compress.modules import CONVOLUTIONS, device_of
from compress.policy import Context, EpochPolicy, Plan
from compress.quantization.placement import Placement
from compress.quantization.quantized import Quantizers, attach_quantizers, placement_of, quantizers_of
from compress.quantization.rounders import ActivationRounder, WeightRounder
from compress.quantization.rules import require_matches, rule_for
from compress.quantization.settings import FakeQuantizeSettings

_LAYERS = (*CONVOLUTIONS, nn.Linear, nn.Embedding)
_INPUT = ":input"


def place_rounders(model: nn.Module, settings: FakeQuantizeSettings, target: str) -> Placement:
    modules = dict(model.named_modules())
    require_matches(settings.rules, modules)
    layers, activations = {}, {_INPUT: settings.input_bits} if settings.input_bits else {}
    for name, module in modules.items():
        rule = rule_for(settings.rules, [name]) or settings
        if type(module) in _LAYERS and (rule.weight_bits or rule.bias_bits):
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
        vars(modules[name])["forward"] = rounder.run
    for name, bits in placement["activations"].items():
        activation = ActivationRounder(name, bits, placement["method"])
        quantizers.activations.append(activation)
        if name == _INPUT:
            model.register_forward_pre_hook(activation.before)
        else:
            modules[name].register_forward_hook(activation.after)
    attach_quantizers(model, quantizers.to(device_of(model)))


class FakeQuantization(EpochPolicy):
    def __init__(self, settings: FakeQuantizeSettings, context: Context, window: Window) -> None:
        super().__init__(context, window)
        self.settings, placement = settings, place_rounders(context.model, settings, context.target)
        if (earlier := placement_of(context.model)) is None:
            insert_rounders(context.model, placement)
        elif earlier != placement:
            raise InputError("the model is quantized already, and in another way. Start from its float version.")
        bits = f"weights {settings.weight_bits or 'float'}, activations {settings.activation_bits or 'float'}"
        self.plan = Plan(
            f"fake-quantize ({settings.method}, {bits})", [e["weight"] for e in placement["layers"].values()]
        )
        self.plan.notes.append("The model is quantized from the first step to the last, whatever the window.")

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """PACT's clips get a group of their own, unless the optimizer has them already and their decay is its own."""
        clips, decay = list(quantizers_of(self.context.model).parameters()), self.settings.clip_decay
        own = set(map(id, clips))
        if own <= {id(p) for group in optimizer.param_groups for p in group["params"]} and (decay is None or not own):
            return
        for group in optimizer.param_groups:
            group["params"][:] = [parameter for parameter in group["params"] if id(parameter) not in own]
        rates = {key: value for key, value in optimizer.param_groups[0].items() if key in ("lr", "initial_lr")}
        optimizer.add_param_group({"params": clips} | rates | ({} if decay is None else {"weight_decay": decay}))
