"""A sentence-transformers model's own files, which say how texts are prepared and how token outputs are pooled."""

import io
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch

from compress.answers.pooling import ACTIVATIONS, Step
from compress.errors import InputError, suggest

MODULE_FILE = re.compile(
    r"modules\.json|sentence_\w+_config\.json|config_sentence_transformers\.json|\w+/(config\.json|model\.safetensors)"
)
"""Matches the paths that these files can have."""
MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Maps the flags in older pooling configs to pooling modes. The modes' results are concatenated in this order."""
_WITH_WEIGHTS = ("Dense", "LayerNorm")
_SUPPORTED = ("Transformer", "Pooling", "Normalize", "Dropout", *_WITH_WEIGHTS)
_EARLY_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlnet")


@dataclass
class SentenceModules:
    """The configs and weights of a sentence-transformers model's modules."""

    files: dict[str, bytes]
    """The files' contents by path in the model's folder. Checkpoints and run folders keep them with the tokenizer."""

    @classmethod
    def among(cls, files: Mapping[str, bytes]) -> "SentenceModules | None":
        return cls.fetch(files.get)

    @classmethod
    def only_pooling(cls, config: bytes) -> "SentenceModules":
        listing = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
        return cls({"modules.json": json.dumps(listing).encode(), "1_Pooling/config.json": config})

    @classmethod
    def fetch(cls, read: Callable[[str], bytes | None]) -> "SentenceModules | None":
        """Gather the files through `read`, which returns None for a missing file.

        Return None if the model is not a sentence-transformers embedding model.
        """
        if (listing := read("modules.json")) is None:
            if (pooling := read("1_Pooling/config.json")) is None:
                return None
            return cls.only_pooling(pooling)
        modules = cls({"modules.json": listing})
        kinds = [kind for kind, _ in modules.listed()]
        if kinds == ["Transformer"]:  # a cross-encoder, which transformers runs by itself
            return None
        if "Pooling" not in kinds or not set(kinds) <= set(_SUPPORTED):
            raise InputError(
                f"this sentence-transformers model has the modules {', '.join(kinds)}. Only a Pooling with "
                f"{', '.join(_WITH_WEIGHTS)} or Normalize can be reproduced. "
                "Wrap it in a module of your own that returns the embedding, and pass that."
            )
        wanted = [
            "config_sentence_transformers.json",
            *(f"{path}/config.json" for _, path in modules.listed() if path),
        ]
        modules.files |= {name: content for name in wanted if (content := read(name)) is not None}
        for family in _EARLY_FAMILIES:
            if (content := read(f"sentence_{family}_config.json")) is not None:
                modules.files["sentence_bert_config.json"] = content
                break
        for kind, path in modules.listed():
            if kind in _WITH_WEIGHTS:
                modules.files[f"{path}/model.safetensors"] = _weights_of(path, read)
        return modules

    def json_of(self, name: str) -> Any:
        return json.loads(self.files.get(name, b"{}"))

    def listed(self) -> list[tuple[str, str]]:
        """Return the class name and the path of each module in modules.json."""
        return [(module["type"].rpartition(".")[2], module["path"]) for module in self.json_of("modules.json")]

    @property
    def _pooling(self) -> dict[str, Any]:
        path = next(path for kind, path in self.listed() if kind == "Pooling")
        return dict(self.json_of(f"{path}/config.json"))

    @property
    def modes(self) -> list[str]:
        named = self._pooling.get("pooling_mode")
        flagged = [mode for flag, mode in MODE_OF_FLAG.items() if self._pooling.get(flag)]
        return [named] if isinstance(named, str) else list(named or flagged or ["mean"])

    @property
    def pools_prompt(self) -> bool:
        return bool(self._pooling.get("include_prompt", True))

    @property
    def max_length(self) -> int | None:
        """The `max_seq_length`, or None for newer models, which keep it in their tokenizer's config."""
        length: int | None = self.json_of("sentence_bert_config.json").get("max_seq_length")
        return length

    @property
    def lower_cases(self) -> bool:
        return bool(self.json_of("sentence_bert_config.json").get("do_lower_case"))

    @property
    def prompts(self) -> dict[str, str]:
        return dict(self.json_of("config_sentence_transformers.json").get("prompts") or {})

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.json_of("config_sentence_transformers.json").get("default_prompt_name"), "")

    def steps(self) -> list[Step]:
        """Return the modules that follow the pooling."""
        steps = []
        for kind, path in self.listed():
            if kind == "Normalize":
                steps.append(Step(kind))
            elif kind in _WITH_WEIGHTS:
                config, file = self.json_of(f"{path}/config.json"), f"{path}/model.safetensors"
                activation = config.get("activation_function", "Tanh").rpartition(".")[2]
                if activation not in ACTIVATIONS:
                    raise InputError(f"{path} has the activation {activation}. {suggest(activation, ACTIVATIONS)}")
                steps.append(
                    Step(kind, file, safetensors.torch.load(self.files[file]), config | {"activation": activation})
                )
        if size := self.json_of("config_sentence_transformers.json").get("truncate_dim"):
            steps.append(Step("Truncate", config={"size": size}))
        return steps


def _weights_of(path: str, read: Callable[[str], bytes | None]) -> bytes:
    """Return a module's weights as float32 safetensors, which NumPy can read without torch."""
    if (content := read(f"{path}/model.safetensors")) is not None:
        weights = safetensors.torch.load(content)
    elif (content := read(f"{path}/pytorch_model.bin")) is not None:
        weights = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    else:
        raise InputError(f"the model's module {path} has no weights. Download the whole model.")
    return safetensors.torch.save({name: tensor.float().contiguous() for name, tensor in weights.items()})
