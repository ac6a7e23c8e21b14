import csv
import io
from pathlib import Path

import pytest

from compress import InputError
from compress.data.columns import infer_columns
from compress.data.layout import is_table, table_files
from compress.pipeline.scaffold import describe_data
from tests.data.writing import written

CELLS = {
    "text": lambda row: f"a sentence about the film {row}",
    "word": lambda row: f"a{row * 7919:x}",
    "class": lambda row: row % 2,
    "name": lambda row: ["bad", "good"][row % 2],
    "phrase": lambda row: ["not good at all", "good in every way"][row % 2],
    "group": lambda row: ["north", "east", "west"][row % 3],
    "split": lambda row: ["train", "train", "test"][row % 3],
    "date": lambda row: f"2024-03-{row % 5 + 1:02}",
    "count": lambda row: row + 1,
    "number": lambda row: row * 37 % 101,
    "image": lambda row: f"{row}.png",
    "list": lambda row: ["a"] * (row % 3 + 1),
    "pair": lambda row: ["a", "b"],
    "record": lambda row: {"text": ["a"], "answer_start": [row]},
}


def write_columns(columns):
    """`columns` are words of the form name:cells, with a key of CELLS after the colon."""
    names, kinds = zip(*(column.split(":") for column in columns.split()), strict=True)
    csv.writer(file := io.StringIO()).writerows([names, *([CELLS[kind](row) for kind in kinds] for row in range(30))])
    return written(file.getvalue())


@pytest.mark.parametrize(
    ("columns", "inputs", "target"),
    [
        ("date:date text:text label:class", "text", "label"),
        ("text:text when:date", "text", None),
        ("text:text split:split label:class", "text", "label"),
        ("text:text usage:split", "text", None),
        ("textID:word text:text sentiment:name", "text", "sentiment"),
        ("tweetid:word text:text label:class", "text", "label"),
        ("text:text label:class label_text:phrase", "text", "label"),
        ("text:text label:class sentiment:name", "text", "label"),
        ("text:text label:class meta:record", "text", "label"),
        ("reviewId:number review:text", "review", None),
        ("PassengerId:count age:number paid:number label:class", "age paid", "label"),
        ("RowNumber:count age:number fold:class y:class y_code:class", "age", "y"),
        ("file:image ClassId:class", "file", "ClassId"),
        ("sentence1:text sentence2:text score:number", "sentence1 sentence2", "score"),
        ("qid1:number text_a:text text_b:text", "text_a text_b", None),
        ("question:text passage:text label:class", "question passage", "label"),
        ("pairID:word premise:text hypothesis:text", "premise hypothesis", None),
        ("query:group document:text", "query document", None),
        ("review_title:text review_text:text label:class", "review_title review_text", "label"),
        ("question:text context:text label:class", "question context", "label"),
        ("id:count title:group context:text question:text answers:record", "question context", "answers"),
        ("title:group context:text question:text", "question context", None),
        ("id:count tokens:list pos_tags:list chunk_tags:list ner_tags:list", "tokens", "ner_tags"),
        ("text:text tokens:list tags:pair labels:list lang:group", "tokens", "labels"),
        ("tokens:list", "tokens", None),
        ("text:text labels:list", "text", "labels"),
        ("a:image b:image", "a", "b"),
        ("clean:image noisy:image sigma:number", "noisy", "clean"),
        ("hr_path:image lr_path:image", "lr_path", "hr_path"),
        ("target:image input:image", "input", "target"),
    ],
)
def test_columns_with_one_sensible_reading_are_inferred(columns, inputs, target):
    assert infer_columns(write_columns(columns))[:2] == (inputs.split(), target)


@pytest.mark.parametrize(
    "columns",
    [
        "text:text author:word label:class",
        "text:text region:group label:class",
        "text:text selected_text:text label:class",
        "text:text year:number",
        "n:count age:number label:class",
        "embedding:list label:class",
        "tokens:list upos:list xpos:list",
        "left:image right:image label:class",
    ],
)
def test_other_columns_are_asked_for(columns):
    with pytest.raises(InputError, match=r"Name (the inputs|them)"):
        infer_columns(write_columns(columns))


def test_amounts_with_a_currency_are_not_taken_for_classes():
    with pytest.raises(InputError, match=r"row 2, column 'target': .* is not a number"):
        infer_columns(written("area,target\n50,$12.50\n70,$19.99\n"))


def test_named_columns_are_taken_as_they_are():
    path = write_columns("text:text author:word userId:class")
    assert infer_columns(path, ["text", "author"], "userId")[:2] == (["text", "author"], "userId")
    write_columns("text:text author:word stars:class votes:number")
    for target in ("stars", None):
        block = describe_data("table.csv", None, None, [("data.inputs", "text"), ("data.target", target)])[1]
        assert (block["inputs"], block["target"]) == (["text"], target)


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        ("train.conll dev.conll test.conll README.txt", "train.conll dev.conll test.conll"),
        ("train.txt valid.txt", "train.txt valid.txt"),
        ("train-v2.0.json dev-v2.0.json", "train-v2.0.json dev-v2.0.json"),
        ("train.csv.gz test.parquet", "train.csv.gz test.parquet"),
        ("corpus.txt README.txt dataset_info.json", "corpus.txt"),
        ("train.csv train.xlsx test.json README.txt dataset_info.json", "train.csv"),
        ("reviews.csv reviews.xlsx train.txt", "reviews.csv"),
        ("labels.parquet notes.txt images/a.png", "labels.parquet"),
        ("cat/a.png dog/a.png README.txt classes.txt names.json", None),
        ("photos/cat/a.png notes.txt", None),
        ("train/cat/a.png train.txt train.json", None),
        ("a.png a.txt", None),
        ("a.flac transcripts.txt", None),
    ],
)
def test_a_folders_tables_are_told_from_its_notes(files, splits):
    for name in files.split():
        written("", f"set/{name}")
    assert is_table(Path("set")) == bool(splits)
    if splits:
        expected = dict(zip(splits.split(), ["train", "validation", "test"], strict=False))
        expected |= {name: "test" for name in expected if name.startswith("test")}
        assert {file.name: split for split, file in table_files(Path("set")).items()} == expected
