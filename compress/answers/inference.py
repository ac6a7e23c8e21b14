"""Inferring a model's kind of answer: from what was declared, or else from the model, the targets and the outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from compress.answers.catalog import answer_class, build_answer
from compress.answers.heads import image_encoder_output, kind_of_model
from compress.answers.pooling import Pooling
from compress.answers.unknown import Unknown
from compress.core.answer import Answer, AnswerContext, Examples, Reading
from compress.core.inputs import Inputs, batch_size, call, cloned, named_outputs, take, tensors_in, values_per_input
from compress.core.layers import layers_of
from compress.core.modules import preserve_state
from compress.core.padding import real_tokens
from compress.core.samples import Samples
from compress.core.signature import signature_of

# An answer learns the scale of the original's outputs from a sample of this size, in inputs or in their values.
_MOST_INPUTS, _MOST_VALUES = 256, 1 << 23
_KIND_OF_OUTPUT = {
    "start_logits": "span",
    "pred_boxes": "boxes",
    "sentence_embedding": "embedding",
    "last_hidden_state": "embedding",
}
_LOGITS_BY_RANK = {2: "class", 3: "tags", 4: "mask"}


class _SigmoidWatcher(TorchFunctionMode):
    """Records the last sigmoid's result, to tell probabilities from logits that happen to lie between 0 and 1."""

    last: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "").startswith(("sigmoid", "expit")):
            self.last = result
        return result


def settle_answer(
    kind: str | None, context: AnswerContext, model: Callable[..., Any], examples: Examples, assume_logits: bool = False
) -> Answer:
    """Run the model on a batch, fill in `context` from its outputs, and return its answer after checking it.

    `kind` is what the user or the model's files have declared, if anything. Outputs whose kind can't be inferred are
    read as logits with `assume_logits`, and otherwise get the `Unknown` answer.
    """
    with _SigmoidWatcher() as sigmoid:
        outputs = _outputs(model, examples.inputs)
    if kind is None and isinstance(model, nn.Module):
        kind = _declared_kind(model, examples)
    answer = answer_for(kind, context, model, outputs, examples, assume_logits, sigmoid.last)
    answer.check(outputs, examples)
    return answer


def answer_for(
    kind: str | None,
    context: AnswerContext,
    model: Callable[..., Any],
    outputs: Any,
    examples: Examples,
    assume_logits: bool,
    last_sigmoid: Tensor | None = None,
) -> Answer:
    """Infer the answer as `settle_answer` does, but from given outputs and without checking it."""
    if isinstance(outputs, Tensor) and (signature := signature_of(model)):
        outputs = {signature.outputs[0].name: outputs}
    named = named_outputs(outputs)
    if kind is None and context.output is None:
        kind = next((kind for name, kind in _KIND_OF_OUTPUT.items() if name in named), None)
    if kind == "embedding":
        _find_embedding(context, model, named, examples.inputs)
    elif context.output is None and examples.targets is not None:
        context.output = _output_for_targets(named, examples.targets, build_answer(kind or "class", context))
    name = build_answer(kind or "class", context).output_name(named)
    main = build_answer(kind or "class", context).select(named).detach().float()
    if isinstance(model, nn.Module):
        context.masks_of = partial(real_tokens, model)
        context.axis = _channel_axis(model, main.shape, context.masks_of(examples.inputs))
        is_sigmoid = last_sigmoid is not None and torch.equal(last_sigmoid.float().flatten(), main.flatten())
        context.gives_probabilities = is_sigmoid or _is_softmax(main, context.axis)
    elif isinstance(examples.inputs, Mapping):  # An ONNX file's metadata has set the rest of the context.
        context.masks_of = partial(real_tokens, nn.Identity())

    if kind is None and examples.targets is not None:
        kind = _kind_of_targets(main, examples)
    if kind is None:
        others = [each for each in named.values() if each is not named[name] and each.is_floating_point()]
        is_alone = context.output is not None or not others or name in ("logits", "out")
        kind = (
            _kind_of_outputs(main, context.axis, examples.inputs, assume_logits or name == "logits")
            if is_alone
            else "values"
        )
    if kind is not None:
        return build_answer(kind, context)
    return Unknown(context, [build_answer(each, context) for each in _possible_kinds(main, context)])


def _outputs(model: Callable[..., Any], inputs: Inputs) -> Any:
    with preserve_state(model if isinstance(model, nn.Module) else nn.Identity()), torch.no_grad():
        return call(model, cloned(inputs))


def _declared_kind(model: nn.Module, examples: Examples) -> str | None:
    kind = kind_of_model(model)
    if kind == "transcript":
        return None  # Plain batches have no tokenizer to decode with, so their logits are judged directly.
    if kind == "score" and not _holds_pairs(model, examples.inputs):
        return "values" if examples.targets is None else None
    return kind


def _holds_pairs(model: Any, inputs: Inputs) -> bool:
    """Tell whether the inputs are text pairs, by `token_type_ids` or, as RoBERTa has none, by an inner separator."""
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return False
    if "token_type_ids" in inputs and inputs["token_type_ids"].any():
        return True
    separator = getattr(model.config, "sep_token_id", None) or getattr(model.config, "eos_token_id", None)
    is_separator = isinstance(separator, int) and separator != model.config.pad_token_id
    return is_separator and bool(((inputs["input_ids"] == separator).sum(1) > 1).all())


def _find_embedding(context: AnswerContext, model: Any, named: dict[str, Tensor], inputs: Inputs) -> None:
    """Set in `context` where an image encoder's embedding is: its pooled output, or else its first (CLS) token.

    The default, `last_hidden_state`, would give a vector for each patch.
    """
    is_image = tensors_in(inputs)[0].ndim == 4
    has_projection = named.keys() & set(answer_class("embedding").usual_outputs) - {"last_hidden_state"}
    if context.output or context.pooling or has_projection or not (is_image and "last_hidden_state" in named):
        return
    context.output = image_encoder_output(model, list(named))
    if context.output is None and named["last_hidden_state"].ndim == 3:
        context.pooling = Pooling(["cls"])


def _output_for_targets(named: dict[str, Tensor], targets: Tensor, answer: Answer) -> str | None:
    """Return the name of the output whose shape fits the targets best, or None if it would be read anyway.

    For class indices it is the narrowest output with enough classes, since features are wider than logits.
    """
    if len(named) < 2 or named.keys() & {*answer.usual_outputs, "out"} or not isinstance(targets, Tensor):
        return None
    outputs = {name: each for name, each in named.items() if each.is_floating_point() and each.ndim}
    fitting = [name for name, each in outputs.items() if each.numel() == targets.numel()]
    if targets.numel() == len(targets) and not targets.is_floating_point() and answer.kind == "class":
        least = max(int(targets.max()) + 1, len(answer.context.labels or ()), 2)
        wide_enough = [name for name, each in outputs.items() if each.ndim == 2 and each.shape[1] >= least]
        if wide_enough and next(iter(named)) not in fitting:
            fitting = sorted(wide_enough, key=lambda name: outputs[name].shape[1])
    return fitting[0] if fitting and fitting[0] != next(iter(named)) else None


def _channel_axis(model: nn.Module, shape: Sequence[int], masks: list[Tensor]) -> int:
    """Return the output's class or channel axis. In a 3-D output it is 2 for tokens, and 1 after a 1-D convolution."""
    if len(shape) != 3:
        return 1
    if shape[1] != shape[2] and any(mask.shape == shape[:2] for mask in masks):
        return 2
    for layer in reversed(layers_of(model).values()):
        width = len(layer.outputs_first(layer.weight)) if layer.type.kind != "embedding" else len(layer.weight)
        if axes := [axis for axis in ((1, 2) if layer.type.kind.endswith("conv") else (2, 1)) if shape[axis] == width]:
            return axes[0]
    return 2


def _is_softmax(values: Tensor, axis: int) -> bool:
    if values.ndim < 2 or values.shape[axis] < 2:
        return False
    return bool((values >= 0).all() and ((values.sum(axis) - 1).abs() < 1e-3).all())


def _kind_of_targets(output: Tensor, examples: Examples) -> str:
    targets, first_input = examples.targets, tensors_in(examples.inputs)[0]
    is_binary = bool(((targets == 0) | (targets == 1)).all())
    if output[0].numel() == targets[0].numel():  # there is a target for each output
        if output.ndim == 4:
            return "mask" if is_binary and output.shape[1] == 1 else "image" if output.shape[1] <= 4 else "values"
        if output.ndim > 2 or not is_binary:
            return "values"
        return "class" if output[0].numel() > 1 and (targets.sum(1) == 1).all() else "labels"
    if targets.is_floating_point() and not torch.equal(targets, targets.round()):
        return "values"
    if output.ndim == 3 and targets.shape == first_input.shape and not first_input.is_floating_point():
        is_copy = ((targets == first_input) | (targets < 0)).all()
        is_shifted = ((targets[:, :-1] == first_input[:, 1:]) | (targets[:, :-1] < 0)).all()
        if is_copy or is_shifted:
            return "next_token"
    return _LOGITS_BY_RANK.get(output.ndim, "class")


def _kind_of_outputs(output: Tensor, axis: int, inputs: Inputs, assume_logits: bool) -> str | None:
    """Infer the kind from the outputs alone, or return None if they are ambiguous."""
    if output.ndim == 4 and _resembles(output, tensors_in(inputs)[0]):
        return "image"
    if output.ndim not in _LOGITS_BY_RANK:
        return "values" if output.ndim > 4 else None
    if output.shape[axis] < 2:
        return None
    if output.ndim == 2 and ((output.norm(dim=1) - 1).abs() < 1e-3).all() and not _is_softmax(output, axis):
        return "embedding"
    is_normalized = _is_softmax(output, axis) or _is_softmax(output.exp(), axis)
    return _LOGITS_BY_RANK[output.ndim] if is_normalized or assume_logits else None


def _resembles(output: Tensor, given: Tensor) -> bool:
    """Tell whether each output channel correlates with the input's, as a denoiser's or an upscaler's does."""
    if given.ndim != 4 or output.shape[1] != given.shape[1] or output.shape[1] > 4:
        return False
    size = max(1, given.shape[2] // 2), max(1, given.shape[3] // 2)  # halving averages some of the noise away
    x, y = (F.adaptive_avg_pool2d(each.float().cpu(), size).transpose(0, 1).flatten(1) for each in (output, given))
    return bool(F.cosine_similarity(x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)).min() > 0.7)


def _possible_kinds(output: Tensor, context: AnswerContext) -> list[str]:
    """Return the kinds other than `values` that ambiguous outputs could be."""
    if output[0].numel() == 1:
        return ["labels"]
    if output.ndim == 2:
        return ["class", "labels"] if context.gives_probabilities else ["class", "labels", "embedding"]
    if output.ndim == 3:
        return ["tags"]
    return ["mask", "image"] if output.shape[1] in (1, 3) else ["mask"]


def sample_of(
    answer: Answer, original: Callable[..., Any], batches: Iterable[Inputs]
) -> Iterator[tuple[Reading, Examples]]:
    """Lazily yield the original's answers to the first inputs, for `Answer.fit`."""
    seen = 0
    for inputs in batches:
        wanted = max(8, min(_MOST_INPUTS, _MOST_VALUES // values_per_input(inputs)))
        inputs = take(inputs, 0, wanted - seen)
        yield answer.read(_outputs(original, inputs), inputs), Examples(inputs)
        if (seen := seen + batch_size(inputs)) >= wanted:
            return


def answer_of(samples: Samples) -> Answer:
    """Return the answer of the model in `samples`. Outside a recipe no task has set it, so it is inferred here."""
    if samples.answer is None:
        context, inputs = (
            AnswerContext(samples.declared.output, decode=samples.declared.decode),
            next(samples.inputs(1)),
        )
        samples.answer = settle_answer(samples.declared.kind, context, samples.model, Examples(inputs))
        samples.answer.fit(sample_of(samples.answer, samples.model, samples.inputs()))
    return samples.answer
