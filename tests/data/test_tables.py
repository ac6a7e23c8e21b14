import random
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from compress import InputError
from compress.config.data import DataSettings
from compress.data import tables
from compress.data.columns import infer_columns
from compress.data.dataset import Data
from compress.data.declared import Declared
from compress.data.tables import read_table
from compress.data.text import load_tokenizer, tokenized
from compress.tasks.task import Task
from tests.data.writing import written
from tests.texts import WORDS, save_tokenizer, write_reviews

STARS = ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"]


def data(known=None, kind="class", **keys):
    return Data(
        DataSettings.parse({"name": "table", "path": "table.csv"} | keys),
        torch.device("cpu"),
        kind,
        Declared(labels=known),
    )


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.csv", '\ufefftext,price\r\n"Café, bon","1,234.5"\r\n\r\n,\r\nb,2\r\n', "Café, bon"),
        ("a.csv", "Prices;\n\ntext;price\nCafé, bon;1.234,5\nb;2\nTotal;1236,5".encode("cp1252"), "Café, bon"),
        ("a.csv", 'text,price\n"two\n""lines""",1234.5\nb,2', 'two\n"lines"'),
        ("a.tsv", 'Title\ntext\tprice\n" bare\t1234.5\n5"\t2', '" bare'),
        ("a.tsv", 'text\tprice\n"two\nlines"\t1234.5\nb\t2'.encode("utf-16"), "two\nlines"),
        ("a.jsonl", '{"text": "a", "price": 1234.5}\n\n{"price": 2, "text": "b"}', "a"),
    ],
)
def test_tables_read_as_spreadsheets_save_them(name, content, first):
    table = read_table(written(content, name))
    assert (table.column("text")[0], table.numbers("price", None)) == (first, [1234.5, 2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n,3\n4,5", "row 4, column 'a': the cell is empty"),
        ("a,b\n1,2\nn/a,3\n4,5", "row 3, column 'a': 'n/a' is not a number"),
        ("a;b\n1,234;2\n5;3", "row 2, column 'a': '1,234' may be 1234 or 1.234. Set data.decimal"),
        ("a,b\n1,2\n1,2,3\n4,5", "row 3: has 3 cells"),
        ('a,b\n1,2\n"3,4\n5,6', "row 3: a cell starts with"),
        ("a,b\n", "has no rows"),
        ("aa,b\n1,2", "no column 'a'. Did you mean 'aa'"),
    ],
)
def test_a_fault_names_its_row_and_column(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_table(written(content)).numbers("a", None)


def test_an_ambiguous_number_is_settled_by_the_others_or_the_setting():
    assert read_table(written("a;b\n1,234;2,5\n5;3")).numbers("a", None) == [1.234, 5]
    assert read_table(written("a;b\n1,234;2\n5;3")).numbers("a", ".") == [1234, 5]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("id,review,stars\n1,a fine film,5\n2,a dull one,1", (["review"], "stars", "classification")),
        ("one,two,score\na b,c d,0.5\ne f,g h,4", (["one", "two"], "score", "regression")),
        ("file\na.png\nb.png", (["file"], None, "classification")),
        ("a,b,y\n1,2,0\n3,4,1", (["a", "b"], "y", "classification")),
        ("a,b,c\n1,2,0\n3,4,1", "may be any of a, b, c"),
        ("text,age,label\na b,2,0\nc d,4,1", "Name the inputs"),
    ],
)
def test_columns_are_inferred_only_where_one_reading_is_sensible(content, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            infer_columns(written(content))
    else:
        assert infer_columns(written(content)) == expected


@pytest.mark.parametrize(
    ("cells", "known", "classes", "numbers"),
    [
        (["negative", "Positive"], ["POSITIVE", "NEGATIVE"], 2, [1, 0]),
        (["1", "0"], ["POSITIVE", "NEGATIVE"], 2, [1, 0]),
        (["388", "7"], list(map(str, range(1000))), 1000, [388, 7]),
        (["1", "0"], list(map(str, range(1000))), 2, [1, 0]),
        (["10", "-1", "2"], None, 3, [2, 0, 1]),
        (["c", "a", "b"], ["x", "y"], 3, [2, 0, 1]),
        (["1", "2", "3", "4"], STARS, 5, [0, 1, 2, 3]),
        (["2", "5"], STARS, 5, [1, 4]),
        (["1", "2", "3", "4", "5"], STARS[::-1], 5, [4, 3, 2, 1, 0]),
        (["0", "1", "4"], STARS, 5, [0, 1, 4]),
        (["1", "2", "3"], ["LABEL_0", "LABEL_1", "LABEL_2"], 3, [0, 1, 2]),
        (["-1", "0", "1"], ["0", "1", "2"], 3, [0, 1, 2]),
        (["negative", "positive", "unsure"], ["negative", "neutral", "positive"], 3, [0, 2, 1]),
        (["neg", "pos"], ["POSITIVE", "NEGATIVE"], 2, [1, 0]),
        (["not_spam", "spam"], ["Spam", "Not spam"], 2, [1, 0]),
    ],
)
def test_classes_map_to_those_of_a_trained_model(cells, known, classes, numbers):
    written("x,label\n" + "".join(f"1.5,{cell}\n" for cell in cells * 4))
    made = data(known, target="label")
    assert len(made.labels) == classes and made.splits["train"].source.targets[: len(cells)].tolist() == numbers


def test_a_count_of_classes_does_not_undo_the_matching_of_names():
    written("x,label\n" + "1.5,negative\n2.5,positive\n" * 4)
    made = data(["POSITIVE", "NEGATIVE"], target="label", classes=2)
    assert made.splits["train"].source.targets[:2].tolist() == [1, 0]


def test_numbers_that_may_count_from_one_get_a_warning(caplog):
    written("x,label\n" + "1.5,1\n2.5,2\n" * 4)
    data(["bad", "fair", "good"], target="label")
    assert "1 is taken as 'fair'" in caplog.text


def test_the_encoding_reaches_the_data_set():
    written(("x,label\n" + "1.5,猫\n2.5,狗\n" * 4).encode("gbk"))
    assert data(target="label", encoding="gbk").labels == ["狗", "猫"]
    with pytest.raises(InputError, match="'base64' is not an encoding"):
        data(encoding="base64")


def test_each_cell_is_parsed_a_few_times_however_wide_the_table_is(monkeypatch):
    names, parsed = [f"x{number}" for number in range(30)], []
    written(",".join(names) + "".join(f"\n{','.join(f'{row}.{100 + n}' for n in range(30))}" for row in range(1, 21)))
    monkeypatch.setattr(tables, "as_number", lambda *given, parse=tables.as_number: parsed.append(1) or parse(*given))
    assert data(inputs=names).splits["train"].source.inputs[0, 0] == pytest.approx(1.1)
    assert 600 <= len(parsed) <= 5 * 600


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("inputs", [["a"], ["a", "b"]])
def test_a_long_text_gives_the_same_tokens_without_being_tokenized_whole(inputs, side, monkeypatch, caplog):
    save_tokenizer("tokenizer")
    tokenizer, draw, seen = load_tokenizer("tokenizer"), random.Random(0), []
    tokenizer.truncation_side = side
    words = 13 - tokenizer.num_special_tokens_to_add(pair=len(inputs) == 2) - (len(inputs) - 1)
    gaps = [(" ", 20_000), (" " * 40, 3000), (" ", words), (" ", words + 1)]
    texts = [gap.join(draw.choices(WORDS, k=count)) for gap, count in gaps]
    table = read_table(written("a,b\n" + "".join(f"{text},film\n" for text in texts)))
    expected = tokenizer(*map(table.column, inputs), truncation=True, max_length=13)["input_ids"]

    call = type(tokenizer).__call__

    def spy(self, batch, *others, **keys):
        seen.extend(map(len, batch))
        return call(self, batch, *others, **keys)

    monkeypatch.setattr(type(tokenizer), "__call__", spy)
    settings = DataSettings.parse({"name": "table", "path": "table.csv", "inputs": inputs, "max_length": 13})
    assert tokenized(table, torch.zeros(4), tokenizer, settings).fields["input_ids"].view(4, 13).tolist() == expected
    assert max(seen) < 10_000 and "3 of 4 rows are truncated" in caplog.text


def test_dev_is_the_test_split_unless_there_is_a_labelled_one():
    written("x,y\n" + "1,0\n1,1\n" * 20, "train.csv"), written("x,y\n" + "2,0\n" * 7, "dev.csv")

    def sizes():
        return {name: len(split) for name, split in data(path=".", target="y").splits.items()}

    written("x\n3\n", "test.csv")
    assert sizes() == {"train": 36, "validation": 4, "test": 7}
    written("x,y\n3,1\n", "test.csv")
    assert sizes() == {"train": 40, "validation": 7, "test": 1}


def test_image_paths_are_relative_to_the_table():
    Path("set").mkdir()
    Image.new("RGB", (8, 8), "red").save("set/a.png")
    written("file,label\n" + "a.png,0\n" * 5, "set/table.csv")
    assert data(path="set/table.csv", target="label").settings.mean == [1, 0, 0]
    written("file,label\na.png,0\nb.png,1", "set/table.csv")
    with pytest.raises(InputError, match="row 3, column 'file'"):
        data(path="set/table.csv", target="label")


def test_text_is_batched_by_length_and_padded_to_the_longest(caplog):
    save_tokenizer("tokenizer"), write_reviews("table.csv", 203)
    task = Task(data(target="label", tokenizer="tokenizer", max_length=13, batch_size=8), seed=0)
    long = sum(line.count(" ") + 3 > 13 for line in Path("table.csv").read_text().splitlines())
    assert f"{long} of 203 rows are truncated" in caplog.text
    batches = [parts[0][0].ready(task.device) for parts in task.steps(0, task.steps_per_epoch())]
    masks = [batch.inputs["attention_mask"] for batch in batches]
    assert sorted(torch.cat([batch.ids for batch in batches]).tolist()) == list(range(task.size_of("train")))
    assert all(mask[:, -1].any() for mask in masks) and sum(map(torch.sum, masks)) > 0.9 * sum(map(torch.numel, masks))
    assert all(torch.equal(b.inputs["input_ids"] != 0, b.inputs["attention_mask"].bool()) for b in batches)
    assert torch.equal(next(task.steps(5, 6))[0][0].ready(task.device).ids, batches[5].ids)
