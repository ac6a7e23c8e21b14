"""Pooling an encoder's token outputs into one embedding, as sentence-transformers' modules define it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ERF = "np.vectorize(math.erf)"
ACTIVATIONS = {
    "Identity": "{}",
    "Tanh": "np.tanh({})",
    "ReLU": "np.maximum({}, 0)",
    "Sigmoid": "1 / (1 + np.exp(-{}))",
    "SiLU": "{0} / (1 + np.exp(-{0}))",
    "GELU": f"{{0}} * (1 + {_ERF}({{0}} / 2**0.5)) / 2",
}
"""The activations that a Dense module may have, by their names in torch.nn, each as a NumPy expression."""
_POOLED = {
    "cls": "states[0]",
    "max": "states.max(0)",
    "mean": "states.mean(0)",
    "mean_sqrt_len_tokens": "states.sum(0) / len(states) ** 0.5",
    "weightedmean": "np.average(states, 0, np.arange(len(states)) + {first})",
    "lasttoken": "states[-1]",
}
"""Each pooling mode as a NumPy expression, for one text without padding."""


@dataclass
class Step:
    """A module that follows the pooling: `Dense`, `LayerNorm`, `Normalize`, or `Truncate` for a shortened embedding."""

    kind: str
    file: str = ""
    """The path of its weights, relative to the model's folder."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)

    def __call__(self, x: Tensor) -> Tensor:
        weights = self.weights = {name: tensor.to(x.device) for name, tensor in self.weights.items()}
        if self.kind == "Normalize":
            return F.normalize(x, dim=-1)
        if self.kind == "Truncate":
            return x[:, : self.config["size"]]
        if self.kind == "LayerNorm":
            return F.layer_norm(x, x.shape[-1:], weights["norm.weight"], weights["norm.bias"])
        projected = F.linear(x, weights["linear.weight"], weights.get("linear.bias"))
        result: Tensor = getattr(nn, self.config["activation"])()(projected)
        if not self.config.get("use_residual"):
            return result
        return result + (F.linear(x, weights["residual.weight"]) if "residual.weight" in weights else x)

    def usage_lines(self) -> list[str]:
        if self.kind == "Normalize":
            return ["embedding = embedding / np.linalg.norm(embedding)"]
        if self.kind == "Truncate":
            return [f"embedding = embedding[:{int(self.config['size'])}]"]
        lines = ["from safetensors.numpy import load_file", f"weights = load_file({self.file!r})"]
        if self.kind == "LayerNorm":
            return [
                *lines,
                "embedding = (embedding - embedding.mean()) / np.sqrt(embedding.var() + 1e-5)",
                "embedding = embedding * weights['norm.weight'] + weights['norm.bias']",
            ]
        result = ACTIVATIONS[self.config["activation"]].format("projected")
        if self.config.get("use_residual"):
            result += (
                " + weights['residual.weight'] @ embedding" if "residual.weight" in self.weights else " + embedding"
            )
        projection = "projected = weights['linear.weight'] @ embedding + weights.get('linear.bias', 0)"
        return [*lines, projection, f"embedding = {result}"]


@dataclass
class Pooling:
    """Pools token outputs into one embedding, and then applies `steps` to it."""

    modes: list[str]
    """The pooling modes. The results of several modes are concatenated in this order."""
    steps: list[Step] = field(default_factory=list)
    skipped_tokens: int = 0
    """How many tokens at the start belong to a prompt that the model leaves out of its pooling."""

    def __call__(self, states: Tensor, real: Tensor | None) -> Tensor:
        """Pool (batch, tokens, width) into (batch, width), whichever side the padding is on."""
        real = states.new_ones(states.shape[:2], dtype=torch.bool) if real is None else real
        places = real.cumsum(1) * real  # real tokens count from 1
        counted = places > self.skipped_tokens
        embedding = torch.cat([self._pooled(mode, states, places, counted) for mode in self.modes], -1)
        for step in self.steps:
            embedding = step(embedding)
        return embedding

    def _pooled(self, mode: str, states: Tensor, places: Tensor, counted: Tensor) -> Tensor:
        if mode == "max":
            return states.where(counted[..., None], -torch.inf).amax(1)
        weights = {
            "cls": places == self.skipped_tokens + 1,
            "lasttoken": counted & (places == places.amax(1, keepdim=True)),
            "weightedmean": places * counted,
        }.get(mode, counted)
        total = weights.sum(1, keepdim=True).clamp_min(1)
        summed = (states.where(counted[..., None], 0) * weights[..., None]).sum(1)
        return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)

    def usage_lines(self) -> list[str]:
        states = "states = output[0]"
        if self.skipped_tokens:
            states += f"[{self.skipped_tokens}:]  # without the prompt"
        pooled = [_POOLED[mode].format(first=self.skipped_tokens + 1) for mode in self.modes]
        embedding = pooled[0] if len(pooled) == 1 else f"np.concatenate([{', '.join(pooled)}])"
        return [states, f"embedding = {embedding}", *(line for step in self.steps for line in step.usage_lines())]
