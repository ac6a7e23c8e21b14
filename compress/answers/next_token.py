"""The answer of a language model: logits over its vocabulary for the token that follows each one."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from compress.answers.token_logits import TokenLogits, mean_divergence, real_positions
from compress.core.answer import NO_TARGET, Examples, Figures, NameOf, Reading
from compress.core.inputs import Inputs, tensors_in
from compress.core.statistics import Columns, Statistics

_SHOWN_TOKENS = 24


class NextToken(TokenLogits):
    """A language model's next-token logits, scored by perplexity.

    Targets are the input's own tokens, unshifted, with NO_TARGET for padding, like transformers' `labels`.
    """

    kind = "next_token"
    summary = "logits over a vocabulary, for each token"
    metric = "perplexity"
    unit = "% in perplexity"
    higher_is_better = False
    is_own_target = True
    changes_every_example = True
    row_name = "texts"
    enough_examples = 24
    evaluation_batch = 2

    def own_targets(self, inputs: Inputs) -> Tensor:
        tokens = inputs["input_ids"] if isinstance(inputs, Mapping) and "input_ids" in inputs else tensors_in(inputs)[0]
        real = self.mask_for(tokens[..., None], inputs)
        if real is None:
            return tokens
        # After padding on the left, the first real token has nothing to be predicted from.
        return tokens.where(real & F.pad(real[:, :-1], (1, 0)), NO_TARGET)

    def check(self, outputs: Any, examples: Examples) -> None:
        shape = self.select(outputs).shape
        if len(shape) != 3 or shape[:2] != self.own_targets(examples.inputs).shape:
            raise self.misfit(shape, "[batch, tokens, vocabulary], from inputs of [batch, tokens]")

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        losses, counts = _summed_losses(self.logits(outputs), targets)
        return (losses / counts.clamp_min(1)).mean()

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        losses, counts = _summed_losses(self.logits(outputs), examples.targets)
        return {"summed_loss": losses, "predicted": counts}

    def metrics(self, rows: Statistics) -> Figures:
        loss = rows.mean("summed_loss") / rows.mean("predicted").clamp_min(1e-9)
        return {"perplexity": loss.exp(), "loss": loss}

    def drop(self, before: Tensor, after: Tensor) -> Tensor:
        return 100 * (after / before - 1)

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        (tokens, wanted), real, best = original.parts, real_positions(reading), reading.values.argmax(2)
        is_changed = real & (best != tokens[..., 0])
        change, places = (wanted[..., 0].exp() * is_changed).max(1)
        texts, shown = self.own_targets(examples.inputs).tolist(), []
        for row, place in enumerate(places.tolist()):
            shown.append((texts[row][: place + 1][-_SHOWN_TOKENS:], int(tokens[row, place, 0]), int(best[row, place])))
        return self.divergences(reading, original) | {
            "same_tokens": (real & ~is_changed).sum(1).float(),
            "change": change,
            "surest_change": shown,
        }

    def agreement(self, rows: Statistics) -> Figures:
        return {"agreement": rows.percent("same_tokens", "tokens"), "kl": mean_divergence(rows).clamp_min(0)}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        """Estimate the percent rise in perplexity. On text sampled from the original, it grows by a factor of e^KL."""
        return self.drop(mean_divergence(before).exp(), mean_divergence(after).exp())

    def suspected_drop(self, estimate: float, divergence: float, has_targets: bool) -> float:
        """Return the full estimate, since it is accurate and also holds for text that is unlike the data."""
        return estimate

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        context, was, now = after.columns["surest_change"][row]
        decode = self.context.tokenizer.decode if self.context.tokenizer else str
        text = f"…{decode([token for token in context if token != NO_TARGET])}"
        return {"input": text, "label": None, "baseline": decode([was]), "compressed": decode([now])}

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        changed = 100 - float(after.percent("same_tokens", "tokens"))
        return [
            f"The likeliest next token changes at {changed:.1f}% of {int(after['tokens'].sum()):,} positions, and the "
            f"KL divergence from the baseline is {float(self.agreement(after)['kl']):.2g} a token.",
        ]

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        best = "next_token = int(output[0, -1].argmax())"
        return [best, "print(tokenizer.decode([next_token]))" if "max_length" in about else "print(next_token)"]


def _summed_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each text's cross-entropy summed over its predicted tokens, and the number of those tokens."""
    following = F.pad(targets[:, 1:].long(), (0, 1), value=NO_TARGET)
    losses = F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none").view_as(following)
    return losses.sum(1), (following != NO_TARGET).sum(1).float()
