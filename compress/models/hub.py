"""Hugging Face transformers: a model from its config, its published weights, and what it expects of its inputs."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compress.answers.heads import kind_of_architecture
from compress.answers.sentence_modules import SentenceModules
from compress.config.hub import TRUSTED, from_hub, loading
from compress.config.spelling import option
from compress.core.modules import load_state, tensor_at
from compress.core.state import untie_where_different
from compress.errors import InputError, suggest
from compress.models.processors import processor_settings
from compress.models.standardize import STANDARDIZE

log = logging.getLogger(__name__)
AUDIO_INPUTS = ("input_features", "input_values")
_USED_ONLY_IN_PRETRAINING = ("masked_spec_embed", "mask_token")
"""These parameters stand in for masked inputs, and fine-tuned models such as wav2vec2's are published without them."""
_OWN_ARGUMENTS = ("config", "architecture", "num_classes")


def config_of(name: str, args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's config as plain data, which a checkpoint stores among the model's arguments.

    The other arguments override the config's values.
    """
    config: dict[str, Any] = args.get("config") or json.loads(from_hub("AutoConfig", name).to_json_string(False))
    changes = {key: value for key, value in args.items() if key not in (*_OWN_ARGUMENTS, STANDARDIZE)}
    if unknown := [key for key in changes if key not in (*config, "attn_implementation")]:
        raise InputError(f"the model's config has no such key. {suggest(unknown[0], config)}", ("args", unknown[0]))
    return config | changes


def _architecture(config: Mapping[str, Any]) -> str:
    named = str((config.get("architectures") or ["AutoModel"])[0])
    own = [auto for auto, code in (config.get("auto_map") or {}).items() if str(code).endswith(f".{named}")]
    return own[0] if own and TRUSTED.get() else named


def kind_of(args: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """Return the kind of answer that the model's head gives."""
    return kind_of_architecture(
        args.get("architecture") or str((config.get("architectures") or ["AutoModel"])[0]), config
    )


def labels_of(config: Mapping[str, Any]) -> list[str] | None:
    """Return the class names in the config, or None for a model without a classifier.

    The architecture decides, because even the config of such a model has two default labels.
    """
    if not any(word in str(config.get("architectures")) for word in ("Classification", "Segmentation", "Detection")):
        return None
    return [label for _, label in sorted(config["id2label"].items(), key=lambda item: int(item[0]))]


def fitted_arguments(name: str, args: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return `args`, completed with the architecture, config and number of classes that suit the data.

    The head is the one that the config names, unless the data's targets need another kind.
    """
    config = config_of(name, args)
    named, head = _architecture(config), facts.get("head", "")
    fitted = {"architecture": named if head in named else f"AutoModel{head}", "config": config}
    if facts.get("kind") == "embedding" and kind_of({}, config) != "embedding":
        fitted["architecture"] = "AutoModel"  # many encoders still name the head that they were pretrained with
    if facts.get("kind") == "labels":
        config["problem_type"] = "multi_label_classification"
    if config.get("pad_token_id") is None and "pad_token_id" in facts:
        config["pad_token_id"] = facts["pad_token_id"]  # a decoder's classifier needs it to find the last token
    if labels := facts.get("labels"):
        config |= {"id2label": {str(n): label for n, label in enumerate(labels)}, "label2id": None}
    return fitted | {key: facts[key] for key in ["num_classes"] if key in facts} | dict(args) | {"config": config}


def build(name: str, args: Mapping[str, Any]) -> nn.Module:
    # The `*_implementation` keys can name kernels on the hub. Those are remote code, so they need trust.
    values = {
        key: value
        for key, value in config_of(name, args).items()
        if TRUSTED.get() or not key.endswith("_implementation") or value in ("eager", "sdpa")
    }
    with loading(name) as transformers:
        is_known = values["model_type"] in transformers.CONFIG_MAPPING
        kind = transformers.CONFIG_MAPPING[values["model_type"]] if is_known else type(from_hub("AutoConfig", name))
        config = kind.from_dict(values | {"dtype": "float32"} | {key: False for key in ["use_cache"] if key in values})
        config.num_labels, config.name_or_path = args.get("num_classes", config.num_labels), name
        architecture = args.get("architecture") or _architecture(values)
        factory = getattr(transformers, architecture, None)
        if isinstance(factory, type) and issubclass(factory, transformers.PreTrainedModel):
            model: nn.Module = factory(config)
        elif factory and architecture.startswith("AutoModel"):
            model = factory.from_config(config, trust_remote_code=TRUSTED.get())
        else:
            fix = f"If it is the model's own code and you trust it, pass {option('trust_code')}."
            raise InputError(f"transformers has no model class {architecture}. {fix}", ("args", "architecture"))
    return model.train()


def load_pretrained(model: Any, name: str) -> bool:
    """Load the published weights into the model, and return whether it had to keep a newly initialized head.

    The weights go through `from_pretrained`, because transformers knows their older names.
    """
    with loading(name):
        keys = {"ignore_mismatched_sizes": True, "output_loading_info": True, "dtype": torch.float32}
        trained, outcome = type(model).from_pretrained(name, config=model.config, **keys)
    unused = [key for key in outcome["missing_keys"] if key.endswith(_USED_ONLY_IN_PRETRAINING)]
    new = sorted({*outcome["missing_keys"], *(key for key, *_ in outcome["mismatched_keys"])} - {*unused})
    inside = "" if model.base_model is model else f"{model.base_model_prefix}."
    if body := [key for key in new if key.startswith(inside) and "pooler." not in key]:
        raise InputError(f"{name} has no weights that fit {body[0]}. Check model.args.")
    if new:
        log.warning(f"{name} has no weights that fit {', '.join(new)}, so these are new.")
    weights = trained.state_dict() | {key: tensor_at(model, key).detach() for key in unused}
    untie_where_different(model, weights)
    load_state(model, weights)
    return any(not key.startswith(inside) for key in new)


def as_published(model: Any, name: str, args: Mapping[str, Any]) -> nn.Module:
    """Load a model of the same class as transformers itself does, with the config that lies beside its weights."""
    changes = {key: value for key, value in args.items() if key not in (*_OWN_ARGUMENTS, STANDARDIZE)}
    with loading(name):
        published: nn.Module = type(model).from_pretrained(name, dtype=torch.float32, **changes)
    return published


def skeleton(name: str, args: Mapping[str, Any]) -> Any:
    """Build the model on the meta device, which is fast because no weights are allocated."""
    with torch.device("meta"):
        return build(name, args)


def generation_file(name: str) -> bytes | None:
    return _file(name, "generation_config.json")


def expected_inputs(name: str, args: Mapping[str, Any], pretrained: bool) -> dict[str, Any]:
    """Return the tokenizer or the image preprocessing that the model needs, as values for the `data` block."""
    model = skeleton(name, args)
    if model.main_input_name in AUDIO_INPUTS:
        return {"tokenizer": name}
    if model.main_input_name == "input_ids":
        return {"tokenizer": name, "max_length": _positions(model)}
    if model.main_input_name != "pixel_values":
        return {}
    side = getattr(model.config, "image_size", None)
    known: dict[str, Any] = {
        "channels": getattr(model.config, "num_channels", 3),
        "size": [side] * 2 if type(side) is int else side,
    }
    if not pretrained or not (_file(name, "preprocessor_config.json") or _file(name, "processor_config.json")):
        return known
    return known | processor_settings(from_hub("AutoImageProcessor", name), known["channels"])


def _positions(model: Any) -> int:
    """Return the longest sequence that the model accepts. RoBERTa-style models start positions at padding_idx + 1."""
    tables = [module for path, module in model.named_modules() if path.endswith("position_embeddings")]
    skipped = [table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None) is not None]
    return int(max(getattr(model.config, "max_position_embeddings", 0), 0) or 512) - int(max(skipped, default=0))


def _file(name: str, file: str) -> bytes | None:
    with loading(name) as transformers, suppress(OSError):
        return Path(transformers.utils.cached_file(name, file)).read_bytes()
    return None


def sentence_modules(name: str) -> SentenceModules | None:
    return SentenceModules.fetch(partial(_file, name))


def processor_file(name: str, settings: Mapping[str, Any]) -> bytes | None:
    """Return the model's preprocessor_config.json, if it can be loaded and prepares pictures as the settings say."""
    if settings.get("resizing") != "transformers":
        return None
    try:
        processor = from_hub("AutoImageProcessor", name)
    except InputError:
        return None
    own = processor_settings(processor, len(settings["mean"]))
    is_same = all(settings.get(key) == value for key, value in own.items())
    return processor.to_json_string().encode() if is_same else None
