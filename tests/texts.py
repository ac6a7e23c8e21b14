"""A tiny transformer with its tokenizer, and a table for it, made without a network."""

import random
from pathlib import Path

WORDS = ["good", "bad", "film", "the", "very", "plot", "is", "a"]


def save_tokenizer(folder, words=WORDS):
    import transformers

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)


def save_bert(folder, kind="BertForSequenceClassification", words=WORDS, **keys):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    keys = {"id2label": {0: "POSITIVE", 1: "NEGATIVE"}, "max_position_embeddings": 24, "initializer_range": 0.3} | keys
    model = getattr(transformers, kind)(transformers.BertConfig(vocab_size=len(words) + 5, **sizes | keys))
    model.save_pretrained(folder)
    save_tokenizer(folder, words)
    return model.eval()


def write_reviews(path, count=80):
    draw, rows = random.Random(count), ["sentence,label"]
    for number in range(count):
        word, label = [("good", "positive"), ("bad", "negative")][number % 2]
        rows.append(f"{' '.join([word, *draw.choices(WORDS[2:], k=draw.randint(1, 12))])},{label}")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(rows))
