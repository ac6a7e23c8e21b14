import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from compress import InputError
from compress.config.data import DataSettings
from compress.data.columns import infer_columns
from compress.data.dataset import Data
from compress.data.tables import read_table
from compress.tasks.classification import Classification
from tests.texts import save_tokenizer, write_reviews


def written(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def data(known=None, task="classification", **keys):
    return Data(DataSettings.parse({"name": "table", "path": "table.csv"} | keys), torch.device("cpu"), task, known)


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
    ],
)
def test_classes_map_to_those_of_a_trained_model(cells, known, classes, numbers):
    written("x,label\n" + "".join(f"1.5,{cell}\n" for cell in cells * 4))
    made = data(known, target="label")
    assert len(made.labels) == classes and made.splits["train"].source.targets[: len(cells)].tolist() == numbers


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
    task = Classification(data(target="label", tokenizer="tokenizer", max_length=13, batch_size=8), seed=0)
    long = sum(line.count(" ") + 3 > 13 for line in Path("table.csv").read_text().splitlines())
    assert f"{long} of 203 rows are truncated" in caplog.text
    batches = [parts[0][0].ready(task.device) for parts in task.steps(0, task.steps_per_epoch())]
    masks = [batch.inputs["attention_mask"] for batch in batches]
    assert sorted(torch.cat([batch.ids for batch in batches]).tolist()) == list(range(task.size_of("train")))
    assert all(mask[:, -1].any() for mask in masks) and sum(map(torch.sum, masks)) > 0.9 * sum(map(torch.numel, masks))
    assert all(torch.equal(b.inputs["input_ids"] != 0, b.inputs["attention_mask"].bool()) for b in batches)
    assert torch.equal(next(task.steps(5, 6))[0][0].ready(task.device).ids, batches[5].ids)
