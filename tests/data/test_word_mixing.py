from types import SimpleNamespace

import pytest
import torch

import compress
from compress.data.word_mixing import WordMixer
from tests.texts import save_bert, write_reviews

PAD, START, END, MASK = 0, 2, 3, 4


def mixed(share, *seed):
    """Text number n consists of the word 10 + n alone, so each token shows where it came from."""
    rows = [[START, *[10 + n] * (8 + n % 12), END] for n in range(200)]
    tokens = torch.tensor([row + [PAD] * (24 - len(row)) for row in rows])
    tokenizer = SimpleNamespace(mask_token_id=MASK, all_special_ids=[PAD, START, END, MASK])
    mixer = WordMixer(tokenizer, share, 24, torch.device("cpu"))
    numbers = {name: torch.as_tensor(value) for name, value in mixer.draw(200, *seed).items()}
    return tokens, mixer.apply(numbers, {"input_ids": tokens, "attention_mask": tokens != PAD})["input_ids"]


def test_only_words_change_and_only_in_the_given_share_of_texts():
    before, after = mixed(0.5, 1)
    assert torch.equal(after[before < 10], before[before < 10])
    assert ((after == before) | (after == before.roll(1, 0)) | (after == MASK)).all()
    assert ((after != before) & (after != MASK)).any()
    assert (after == MASK).any()
    assert 0.4 < (after != before).any(1).float().mean() < 0.6


def test_the_mix_depends_on_the_seed_alone():
    assert torch.equal(mixed(0.5, 1)[1], mixed(0.5, 1)[1])
    assert not torch.equal(mixed(0.5, 1)[1], mixed(0.5, 2)[1])


def test_mixed_texts_are_refused_where_labels_are_in_the_loss(tmp_path):
    save_bert(tmp_path / "bert")
    write_reviews(tmp_path / "reviews.csv")

    def run(weight, out):
        recipe = {
            "model": {"name": f"transformers/{tmp_path / 'bert'}", "weights": "pretrained"},
            "data": {"name": "table", "path": str(tmp_path / "reviews.csv"), "target": "label", "mix_words": 0.8},
            "train": {"epochs": 1},
            "schedule": {"policies": [{"distill": {"teacher": "baseline", "weight": weight}}]},
        }
        return compress.run(recipe, out=tmp_path / out)

    with pytest.raises(
        compress.InputError, match="mix_words: changes the texts, so that their targets no longer apply"
    ):
        run(0.5, "refused")
    assert run(1.0, "taught")["training"]["epochs"] == 1
