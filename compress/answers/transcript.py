"""The answer of a model that generates text from a recording or from another text.

Losses and sensitivities use teacher forcing, for which the data gives the decoder the original's own tokens. The metric
comes from free-running generation, so that an output that falls into a loop counts with all its words.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from compress.answers.token_logits import TokenLogits, mean_divergence, real_positions
from compress.answers.word_errors import word_errors, words_of, written_words_of
from compress.core.answer import NO_TARGET, Examples, Figures, NameOf, Reading
from compress.core.inputs import Inputs, call, split_batch
from compress.core.statistics import Columns, Statistics
from compress.errors import InputError
from compress.generation.decoding import greedy
from compress.generation.stepping import DECODER_MASK, DECODER_TOKENS, steppers_of

_GENERATED = "generated"
_USUAL_MARGIN = 0.25
"""This guess stands in for `_margins` where the words change, but no token does under teacher forcing."""
_RUNAWAY_WORDS = 20


class Transcript(TokenLogits):
    """Generated text, scored by word error rate.

    Without `context.decoding`, the model has a CTC head, and its output is the most likely token of each frame.
    """

    kind = "transcript"
    summary = "generated text"
    metric = "wer"
    unit = "points of word error rate"
    higher_is_better = False
    learns_from_targets = False
    enough_examples = 40
    evaluation_batch = 1

    def check(self, outputs: Any, examples: Examples) -> None:
        if self.context.tokenizer is None:
            raise InputError(
                "a transcript needs a speech model with recordings, or an encoder-decoder with texts. Name their "
                "folder or table as the data.",
                ("answer",),
            )
        if len(shape := self.select(outputs).shape) != 3:
            raise self.misfit(shape, "[batch, tokens, vocabulary]")

    def predictions(self, predict: Callable[..., Any], inputs: Inputs) -> Any:
        if (rules := self.context.decoding) is None:
            logits = self.select(call(predict, inputs))
            return {"logits": logits, _GENERATED: logits.argmax(2)}
        forced, generated = [], []
        for one in split_batch(inputs, 1):
            begin = steppers_of(predict, one)
            forced.append(begin()(one[DECODER_TOKENS]))
            generated.append(torch.tensor(greedy(begin(), rules)))
        return {"logits": torch.cat(forced), _GENERATED: pad_sequence(generated, True, NO_TARGET)}

    def read(self, outputs: Any, inputs: Inputs) -> Reading:
        mask = inputs[DECODER_MASK] != 0 if isinstance(inputs, Mapping) and DECODER_MASK in inputs else None
        generated = [outputs[_GENERATED]] if isinstance(outputs, Mapping) and _GENERATED in outputs else []
        return Reading((self.logits(outputs), *generated), mask)

    def _texts(self, generated: Tensor) -> list[str]:
        """Decode tokens to text. A CTC tokenizer merges repeats and drops blanks itself, so it must get the blanks."""
        rows = [[token for token in row if token != NO_TARGET] for row in generated.tolist()]
        tokenizer, rules = self.context.tokenizer, self.context.decoding
        if rules is None:
            return [tokenizer.decode(row).strip() for row in rows]
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [tokenizer.decode(row[len(rules.prompt) :], **options).strip() for row in rows]

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        assert examples.records is not None
        errors, words = self._errors(examples.records, self._texts(outputs[_GENERATED]), outputs["logits"])
        return {"errors": errors, "true_words": words, "truth": list(examples.records)}

    def metrics(self, rows: Statistics) -> Figures:
        return {"wer": rows.percent("errors", "true_words")}

    def is_guessing(self, rows: Statistics) -> bool:
        return bool(self.metrics(rows)["wer"] >= self.chance(rows))

    def chance(self, rows: Statistics) -> float:
        return 100.0  # Saying nothing misses every word.

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        was, now = self._texts(original.parts[2]), self._texts(reading.parts[1])
        changes, words = self._errors(was, now, reading.values)
        # One change often leads to others, so a change counts for more as more of an output changes.
        weight = (_margins(reading, original) + changes / words.clamp_min(1)).clamp(max=1)
        columns: Columns = {"change": changes, "words": words, "expected_errors": weight * changes, "text": now}
        return self.divergences(reading, original) | columns

    def agreement(self, rows: Statistics) -> Figures:
        """Return 100 minus the word error rate against the original's outputs, and the KL divergence per token."""
        return {"agreement": 100 - rows.percent("change", "words"), "kl": mean_divergence(rows).clamp_min(0)}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        return after.percent("expected_errors", "words") - before.percent("expected_errors", "words")

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        truth = after.columns["truth"][row] if "truth" in after else None
        return {"label": truth, "baseline": before.columns["text"][row], "compressed": after.columns["text"][row]}

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        changed, words = int(after["change"].sum()), int(after["words"].sum())
        compared = (
            "with their case and punctuation"
            if self.context.generates_from_text
            else "in lower case and without punctuation"
        )
        return [
            f"{changed:,} of the baseline's {words:,} words change. Both files decode greedily, and words are compared "
            f"{compared}."
        ]

    def hidden_damage(self, before: Statistics, after: Statistics) -> list[str]:
        lengths = (torch.tensor([len(words_of(text)) for text in rows.columns["text"]]) for rows in (before, after))
        was, now = lengths
        if not (runaways := int((now > 2 * was + _RUNAWAY_WORDS).sum())):
            return []
        return [
            f"{runaways} of {len(now)} test outputs are far longer than the baseline's, as when a model repeats "
            f"itself. "
            "They are among the changed answers. Compress less, or limit the length where you generate."
        ]

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        return ["print(tokenizer.decode(output[0].argmax(1)))"] if self.context.decoding is None else []

    def metadata(self) -> dict[str, Any]:
        rules = self.context.decoding
        return super().metadata() | ({} if rules is None else {"decoding": asdict(rules)})

    def _errors(self, references: Any, texts: list[str], like: Tensor) -> tuple[Tensor, Tensor]:
        """Return each text's word errors, and the number of words in its reference."""
        split = written_words_of if self.context.generates_from_text else words_of
        pairs = [(split(reference), split(text)) for reference, text in zip(references, texts, strict=True)]
        errors, words = like.new_tensor([[word_errors(*pair), len(pair[0])] for pair in pairs]).unbind(1)
        return errors, words


def _margins(reading: Reading, original: Reading) -> Tensor:
    """Return each example's mean of p(the original's token) - p(the model's token), over the tokens that differ.

    p is the original's probability. If that is calibrated, this is the expected number of errors that a change adds: a
    change between two equally likely words mends as many errors as it makes.
    """
    (tokens, log_probabilities, *_), chosen = original.parts, reading.values.argmax(2, keepdim=True)
    of_chosen = (log_probabilities.exp() * (tokens == chosen)).amax(2)  # A token that was not sampled counts as 0.
    differs = (tokens[..., 0] != chosen[..., 0]) & real_positions(reading)
    margins = (log_probabilities[..., 0].exp() - of_chosen).where(differs, 0)
    return (margins.sum(1) / differs.sum(1)).nan_to_num(_USUAL_MARGIN)
