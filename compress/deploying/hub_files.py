"""The files that transformers, Optimum, sentence-transformers and transformers.js read beside a model.

Optimum still runs on transformers 4, and with it on sentence-transformers 5. So the files are written in the older
spellings, which the newer versions read too.
"""

import json
from collections.abc import Mapping
from typing import Any

from compress.answers.sentence_modules import MODE_OF_FLAG, MODULE_FILE, SentenceModules
from compress.config.models import HUB
from compress.core.resizing import size_before_crop
from compress.data.text import PROCESSOR, is_text_file
from compress.models import hub
from compress.models.processors import INTERPOLATIONS

CONFIG = "config.json"
Metadata = Mapping[str, Any]


def is_hub_model(model: Any) -> bool:
    return hasattr(getattr(model, "config", None), "to_json_string") and hasattr(model, "main_input_name")


def own_processor(name: str, metadata: Metadata) -> bytes | None:
    """Return the hub model's own processor, unless the run has prepared its pictures in another way."""
    return hub.processor_file(name.removeprefix(HUB), metadata) if name.startswith(HUB) else None


def loader_files(model: Any, metadata: Metadata, text_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the loaders' files by their paths. A model that is not from transformers gets only its tokenizer's."""
    files = {name: content for name, content in text_files.items() if is_text_file(name)}
    if "tokenizer_config.json" in files:
        files["tokenizer_config.json"] = as_json(_tokenizer_config(json.loads(files["tokenizer_config.json"]), files))
    if not is_hub_model(model):
        return files
    files[CONFIG] = as_json(_model_config(model, metadata))
    if metadata.get("pooling") and "max_length" in metadata:
        files |= _sentence_files(SentenceModules.among(files), metadata, model.config.get_text_config().hidden_size)
    if metadata.get("crop_mode") in ("center", "squash") and metadata.get("channel_order") != "bgr":
        files[PROCESSOR] = as_json(_plain_processor(metadata))
    return files


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode()


def _model_config(model: Any, metadata: Metadata) -> dict[str, Any]:
    """Return the content of config.json.

    It describes the original model. The loaders read only the labels and the model type, so thinning doesn't matter.
    """
    config: dict[str, Any] = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    if len(labels := metadata.get("labels") or ()) == len(config.get("id2label") or ()) > 0:
        config["id2label"] = dict(enumerate(labels))
    config["label2id"] = {label: int(number) for number, label in (config.get("id2label") or {}).items()}
    # transformers.js chooses a file by its `dtype`, and fp32 stands for the name without a suffix.
    return config | {"architectures": [type(model).__name__], "transformers.js_config": {"dtype": "fp32"}}


def with_loading_keys(content: bytes, has_cache: bool, has_external_data: bool) -> bytes:
    """Return config.json with the keys that tell the loaders about a KV cache and external weight data."""
    config = json.loads(content)
    if has_cache:
        config["use_cache"] = True
    if has_external_data:
        config["transformers.js_config"]["use_external_data_format"] = True
    return as_json(config)


def _tokenizer_config(config: dict[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
    if "chat_template.jinja" in files:  # transformers.js reads the template only from here.
        config["chat_template"] = files["chat_template.jinja"].decode()
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return {key: value for key, value in config.items() if key not in ("name_or_path", "tokenizer_file", "vocab_file")}


def _sentence_files(modules: SentenceModules | None, metadata: Metadata, width: int) -> dict[str, bytes]:
    """Return the files that make sentence-transformers pool, truncate and prompt as the run did."""
    modules = modules or SentenceModules.only_pooling(b"{}")
    listing = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules.listed())
    ]
    modes = [metadata["pooling"]] if isinstance(metadata["pooling"], str) else metadata["pooling"]
    pooling: dict[str, Any] = {flag: mode in modes for flag, mode in MODE_OF_FLAG.items()}
    if modes != [mode for mode in MODE_OF_FLAG.values() if mode in modes]:  # The flags can't give another order.
        pooling = {"pooling_mode": modes}
    pooling |= {"word_embedding_dimension": width, "include_prompt": modules.pools_prompt}
    settings = modules.json_of("config_sentence_transformers.json") | {"default_prompt_name": None}
    if prompt := metadata.get("prompt"):
        name = next((name for name, text in modules.prompts.items() if text == prompt), "default")
        settings |= {"prompts": modules.prompts | {name: prompt}, "default_prompt_name": name}
    files = {
        "modules.json": listing,
        "config_sentence_transformers.json": {key: value for key, value in settings.items() if key != "__version__"},
        "sentence_bert_config.json": {"max_seq_length": metadata["max_length"], "do_lower_case": modules.lower_cases},
    }
    for kind, path in modules.listed():
        if kind == "Pooling":
            files[f"{path}/config.json"] = pooling
        elif kind == "Dense":
            files[f"{path}/config.json"] = _dense_config(modules.json_of(f"{path}/config.json"))
    return {name: as_json(content) for name, content in files.items() if MODULE_FILE.fullmatch(name)}


def _dense_config(config: dict[str, Any]) -> dict[str, Any]:
    """Leave out the newer keys where they have their defaults."""
    defaults = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
    return {
        key: value for key, value in config.items() if (key, value) not in [*defaults.items(), ("use_residual", False)]
    }


def _plain_processor(metadata: Metadata) -> dict[str, Any]:
    """Return the run's preprocessing as a config for `BitImageProcessor`, which only resizes, crops and scales."""
    height, width = size_before_crop(metadata["size"], metadata["center_crop"])
    keeps_aspect = metadata["crop_mode"] == "center"
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": max(height, width)} if keeps_aspect else {"height": height, "width": width},
        "crop_size": dict(zip(("height", "width"), metadata["size"], strict=True)),
        "resample": next(number for number, name in INTERPOLATIONS.items() if name == metadata["interpolation"]),
        "image_mean": metadata["mean"],
        "image_std": metadata["std"],
        "rescale_factor": 1 / 255,
        "do_convert_rgb": len(metadata["mean"]) == 3,
        **dict.fromkeys(("do_resize", "do_center_crop", "do_rescale", "do_normalize"), True),
    }
