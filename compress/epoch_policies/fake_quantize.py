"""The `fake_quantize` policy."""

import torch
from torch import nn

from compress.config.quantization import FakeQuantizeSettings
from compress.config.times import Window
from compress.core.policy import Plan
from compress.core.state import state_of
from compress.epoch_policies.policy import EpochPolicy
from compress.errors import InputError
from compress.quantization.quantized import insert_quantizers, quantizers_of
from compress.quantization.rounders import place_rounders


class FakeQuantization(EpochPolicy):
    def __init__(self, settings: FakeQuantizeSettings, window: Window, model: nn.Module, target: str) -> None:
        super().__init__(model, window)
        self.settings, placement = settings, place_rounders(model, settings, target)
        if (earlier := state_of(model).placement) is None:
            insert_quantizers(model, placement)
        elif earlier != placement:
            raise InputError("the model is quantized already, and in another way. Start from its float version.")
        bits = f"weights {settings.weight_bits or 'float'}, activations {settings.activation_bits or 'float'}"
        self.plan = Plan(
            f"fake-quantize ({settings.method}, {bits})", [e["weight"] for e in placement["layers"].values()]
        )
        self.plan.notes.append("The model is quantized from the first step to the last, whatever the window.")

    def bind_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Give PACT's learned clipping values their own parameter group.

        Nothing changes if the optimizer already has them and `clip_decay` is not set.
        """
        clips, decay = list(quantizers_of(self.model).parameters()), self.settings.clip_decay
        own = set(map(id, clips))
        if own <= {id(p) for group in optimizer.param_groups for p in group["params"]} and (decay is None or not own):
            return
        for group in optimizer.param_groups:
            group["params"][:] = [parameter for parameter in group["params"] if id(parameter) not in own]
        rates = {key: value for key, value in optimizer.param_groups[0].items() if key in ("lr", "initial_lr")}
        optimizer.add_param_group({"params": clips} | rates | ({} if decay is None else {"weight_decay": decay}))
