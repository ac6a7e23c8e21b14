"""Running exported files that have a KV cache. They can be called for a full pass, as their torch models can."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compress.core.bundle import encoder_path
from compress.core.inputs import Inputs, tensors_in
from compress.errors import InputError
from compress.exporting import cache_ports as ports
from compress.exporting.runtime import OnnxModel
from compress.generation.stepping import DECODER_TOKENS, Stepper

Feed = dict[str, np.ndarray]


class Prompt(NamedTuple):
    """Marks inputs for which a decoder's prefill is timed. For plain inputs, the decoding step after them is timed."""

    inputs: Inputs


def open_file(source: Path | bytes, threads: int = 0, as_is: bool = False, fused: bool = True) -> OnnxModel:
    """Open an exported file for running, together with its encoder if it has one."""
    file = OnnxModel(source, threads, as_is, fused)
    if (kind := file.metadata(ports.CACHE_KEY)) == ports.DECODER:
        return DecoderFile(file)
    if kind != ports.ENCODER_DECODER:
        return file
    assert isinstance(source, Path)
    if not (encoder := _encoder_beside(source)).is_file():
        raise InputError(f"{source} is a decoder, and its encoder {encoder} is missing. Keep the two files together.")
    return EncoderDecoderFile(file, OnnxModel(encoder, threads, as_is, fused))


def _encoder_beside(path: Path) -> Path:
    return path.with_name(ports.ENCODER_FILE) if path.name == ports.DECODER_FILE else encoder_path(path)


class CachedFile(OnnxModel):
    """An ONNX file with a KV cache. It handles the cache itself, so its only output is `logits`."""

    def __init__(self, file: OnnxModel) -> None:
        vars(self).update(vars(file))
        self.output_names, self.fixed_batch = ["logits"], None
        self.steps = 0
        """A full pass takes this many of its last tokens one at a time. Checks set it, to exercise the cache."""

    def empty_past(self, batch: int) -> Feed:
        past = (port for port in self.ports.inputs if port.name.startswith(ports.PAST))
        return {port.name: np.zeros((batch, port.shape[1], 0, port.shape[3]), np.float32) for port in past}

    def advance(self, feed: Feed) -> Tensor:
        """Run the file, put its cache into the feed for the next call, and return the logits."""
        logits, *present = self.session.run(None, feed)
        for port, values in zip(self.ports.outputs[1:], present, strict=True):
            if values.size:  # A merged decoder gives its cross-attention's keys and values only once.
                feed[port.name.replace(ports.PRESENT, ports.PAST)] = values
        return torch.from_numpy(logits)

    def steppers(self, inputs: Inputs) -> Callable[[], Stepper]:
        raise NotImplementedError

    def _in_steps(self, step: Stepper, tokens: Tensor) -> list[Tensor]:
        steps = min(self.steps, tokens.shape[1] - 1)
        pieces = list(map(step, tokens.split([tokens.shape[1] - steps, *[1] * steps], 1)))
        return [(torch.cat(pieces, 1) if steps else pieces[0]).to(tokens.device)]


class DecoderFile(CachedFile):
    def outputs(self, inputs: Inputs) -> list[Tensor]:
        named = _by_name(inputs)
        return self._in_steps(self.steppers(named)(), named["input_ids"])

    def steppers(self, inputs: Inputs) -> Callable[[], Stepper]:
        return lambda: partial(self._step, {}, _by_name(inputs))

    def _step(self, feed: Feed, named: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
        self._prepare(feed, named, tokens)
        return self.advance(feed)

    def _prepare(self, feed: Feed, named: Mapping[str, Tensor], tokens: Tensor) -> None:
        """Put the next tokens into the feed, with their attention mask and positions.

        Those come from `named` as far as it has them. Later tokens are unmasked, and their position is their index.
        """
        (batch, count), seen = tokens.shape, feed["attention_mask"].shape[1] if feed else 0
        mask, positions = np.ones((batch, seen + count), np.int64), np.tile(np.arange(seen + count), (batch, 1))
        for name, filled in (("attention_mask", mask), ("position_ids", positions)):
            if name in named:
                given = named[name][:, : seen + count].numpy(force=True)
                filled[:, : given.shape[1]] = given
        feed |= {} if feed else self.empty_past(batch)
        feed |= {"input_ids": _as_tokens(tokens), "attention_mask": mask, "position_ids": positions[:, seen:].copy()}

    def feed(self, inputs: Inputs) -> Feed:
        """Return the arrays for the step that follows these inputs, or for reading a `Prompt`."""
        feed: Feed = {}
        tokens = _by_name(inputs.inputs if isinstance(inputs, Prompt) else inputs)["input_ids"]
        if not isinstance(inputs, Prompt):
            self._step(feed, {}, tokens)
            tokens = tokens[:, -1:]
        self._prepare(feed, {}, tokens)
        return feed


class EncoderDecoderFile(CachedFile):
    def __init__(self, decoder: OnnxModel, encoder: OnnxModel) -> None:
        super().__init__(decoder)
        self.encoder = encoder

    def unload(self) -> None:
        super().unload()
        self.encoder.unload()

    def outputs(self, inputs: Inputs) -> list[Tensor]:
        return self._in_steps(self.steppers(inputs)(), inputs[DECODER_TOKENS])

    def steppers(self, inputs: Inputs) -> Callable[[], Stepper]:
        source = self.encoder.feed({port.name: inputs[port.name] for port in self.encoder.inputs})
        (states,) = self.encoder.session.run(None, source)
        context = {ports.ENCODER_STATES: states, ports.USES_CACHE: np.array([False])}
        if "attention_mask" in source:
            context[ports.ENCODER_MASK] = source["attention_mask"]
        return lambda: partial(self._step, context | self.empty_past(len(states)))

    def _step(self, feed: Feed, tokens: Tensor) -> Tensor:
        feed["input_ids"] = _as_tokens(tokens)
        logits, feed[ports.USES_CACHE] = self.advance(feed), np.array([True])
        return logits

    def timed_run(self, inputs: Inputs) -> Callable[[], object]:
        """Return the run to time: the encoder, then a step for each example token, so all files do the same work."""

        def generate() -> None:
            step = self.steppers(inputs)()
            for token in inputs[DECODER_TOKENS].split(1, 1):
                step(token)

        return generate


def _by_name(inputs: Inputs) -> Mapping[str, Any]:
    return inputs if isinstance(inputs, Mapping) else {"input_ids": tensors_in(inputs)[0]}


def _as_tokens(tokens: Tensor) -> np.ndarray:
    return tokens.to("cpu", torch.int64).contiguous().numpy()
