import csv
import gzip
import io
import json
import pickle
import re
import sys
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from compress import InputError
from compress.config.text import read_text
from compress.data.tables import read_table
from compress.pipeline.scaffold import describe_data
from tests.data.writing import written

ROWS = [{"text": "Café; bon", "price": 12.345, "label": 0}, {"text": "Total", "price": 2, "label": 1}]
CSV = "text,price,label\nCafé; bon,12.345,0\nfine,2,1\n"
LINES = "\n".join(map(json.dumps, ROWS))


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as packed:
        packed.writestr("train.csv", CSV)
    return file.getvalue()


@pytest.mark.parametrize("labels", ["猫狗鸟", "é€ß", "да", "😀™", "Ã½", "ab"])
def test_valid_utf8_is_read_as_utf8(labels, caplog):
    declarations = [f'<meta charset="{name}">' for name in ("windows-1252", "utf-16", "utf-16le")]
    for count in (1, 2, 5, 30, 300):
        for sentence in ("ok", "this is a photo of a small animal in the garden", *declarations):
            text = "text,label\n" + "".join(f"{sentence} {n},{labels[n % len(labels)]}\n" for n in range(count))
            assert read_text(written(text)) == text
    assert not caplog.text


def test_control_characters_and_a_late_accent_are_read():
    for text, encoding in (("\x1b[1mhi\x1b[0m", "utf-8"), ("plain words\n" * 50_000 + "é", "cp1252")):
        assert read_text(written(text.encode(encoding))) == text


def test_an_encoding_that_is_not_unicode_is_named(caplog):
    assert read_table(written(CSV.encode("cp1252"))).column("text")[0] == "Café; bon"
    assert "read as Windows-1252" in caplog.text and "data.encoding" in caplog.text
    with pytest.raises(InputError, match=r"cannot be read as utf-8.*data\.encoding"):
        read_table(Path("table.csv"), "utf-8")


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis"])
def test_the_settings_for_reading_apply_before_there_is_a_recipe(encoding):
    written("文章;点数\n山 川;1,234\n花 月;5\n".encode(encoding))
    task, block = describe_data("table.csv", None, None, [("data.encoding", encoding), ("data.decimal", ",")])
    assert (task, block["inputs"], block["target"]) == ("regression", ["文章"], "点数")


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("header", ["sentence", "Kommentar", "user feedback"])
@pytest.mark.parametrize("mark", ["; ", ";", "|", " | ", "\t", ", "])
@pytest.mark.parametrize("every", [1, 2, 30])
def test_one_column_of_sentences_keeps_its_delimiters(every, mark, header, suffix):
    sentences = [f"film {n} is good{mark if n % every == 0 else ' '}I liked part {n}" for n in range(30)]
    csv.writer(file := io.StringIO(), delimiter="," if suffix == ".csv" else "\t").writerows(zip([header, *sentences]))
    table = read_table(written(file.getvalue(), f"table{suffix}"))
    assert (table.header, table.column(header)) == ([header], sentences)


@pytest.mark.parametrize("delimiter", ",;|\t")
@pytest.mark.parametrize("title", ["Export\n", "Export\n\n", "Reviews of the last year\n"])
def test_a_title_is_not_taken_for_the_only_column(title, delimiter):
    table = read_table(written(title + "text,label\na film,0\nthe plot,1\n".replace(",", delimiter)))
    assert table.column("text") == ["a film", "the plot"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", lambda: parquet(ROWS)),
        ("a.XLSX", lambda: workbook([["Prices"], [], list(ROWS[0]), list(ROWS[0].values()), ["b", 2, 1], ["Total"]])),
        ("a.json", lambda: json.dumps(ROWS, indent=1)),
        ("a.json", lambda: json.dumps({"version": 1, "data": ROWS})),
        ("a.json", lambda: json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]})),
        ("a.json", lambda: LINES),
        ("a.jsonl.gz", lambda: gzip.compress(LINES.encode())),
        ("a.csv.gz", lambda: gzip.compress(CSV.encode())),
    ],
)
def test_every_format_gives_the_same_table(name, content):
    table = read_table(written(content(), name))
    assert (table.column("text")[0], table.numbers("price", None)) == ("Café; bon", [12.345, 2])
    task, block = describe_data(name, ["text"], None)
    assert (task, block["target"]) == ("classification", "label")


def test_a_stored_number_ignores_the_decimal_mark(caplog):
    table = read_table(written(workbook([["a"], [12.345], ["1,5"]], [["other"]]), "a.xlsx"))
    assert table.numbers("a", ",") == table.numbers("a", None) == [12.345, 1.5]
    assert "only the sheet" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", archive, "seems to be a ZIP archive"),
        ("a.pkl", lambda: pickle.dumps(ROWS), "seems to be a Python pickle"),
        ("a.db", lambda: b"SQLite format 3\0" + bytes(84), "seems to be an SQLite database"),
        ("a.dat", lambda: CSV, "seems to be a text file"),
        ("a.png", lambda: "<!DOCTYPE html><html><body>Not found</body></html>", "seems to be a text file"),
        ("a", lambda: bytes(range(256)), "seems to be a binary file"),
        ("a.csv", lambda: workbook([["a"]]), "seems to be an Excel workbook"),
        ("a.csv", lambda: parquet(ROWS), "seems to be a Parquet file"),
        ("a.xlsx", lambda: CSV, "seems to be a text file"),
        ("a.parquet", lambda: parquet(ROWS)[:-20], "cannot be read as Parquet"),
        ("a.csv.gz", lambda: gzip.compress(CSV.encode())[:-9], "cannot be unpacked"),
        ("a.json", lambda: '[{"a": 1},\n{"a": }]', "line 2: this is not valid JSON"),
        ("a.json", lambda: '{"a": 1}', "JSON, but not a table"),
        ("a.json", lambda: '[{"a": 1}, 2]', "row 2: each row must be an object"),
        ("a.json", lambda: '{"images": [], "annotations": []}', "COCO annotations"),
        ("a.json", lambda: '{"data": [{"paragraphs": [{"qas": [{"question": "?"}]}]}]}', "'context' is missing"),
        ("a.conll", lambda: "a O\nb O\n\nNew York B-LOC\n", "line 4: 'New York B-LOC' is not a word with its tag"),
        ("a.txt", lambda: "\n", "has no rows"),
    ],
)
def test_a_file_that_cannot_be_read_is_told_what_it_is(name, content, message):
    written(content(), name)
    with pytest.raises(InputError, match=re.escape(message)):
        describe_data(name, None, None)


def test_a_missing_reader_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="the 'parquet' extra"):
        read_table(written(b"PAR1", "a.parquet"))


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ('["a", "b"]', ["a", "b"]),
        ("['a', \"it's\", ',', 'array(']", ["a", "it's", ",", "array("]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[ 1 -2  3.5]", [1, -2, 3.5]),
        ("[np.int64(1), np.str_('a'), None]", [1, "a", None]),
        ("{'text': array(['a'], dtype=object), 'at': array([], dtype=int32)}", {"text": ["a"], "at": []}),
    ],
)
def test_lists_are_read_as_json_and_as_pandas_saves_them(cell, value):
    csv.writer(file := io.StringIO()).writerows([["id", "cell"], [1, cell]])
    assert read_table(written(file.getvalue())).values("cell") == [value]


def test_lists_survive_json_and_parquet_and_a_fault_names_its_row():
    rows = [{"tokens": ["é", '"'], "answers": {"text": ["a"]}}]
    for path in (written(parquet(rows), "a.parquet"), written(json.dumps(rows), "a.json")):
        assert [read_table(path).values(name)[0] for name in rows[0]] == list(rows[0].values())
    with pytest.raises(InputError, match=r"row 3, column 'a': .* is not a list"):
        read_table(written("a,b\n[1],0\n[1 ... 9],0")).values("a")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_txt_file_keeps_every_line(end):
    lines = ["text", 'a, "b"; c', "text", "Vitamin B", "Total"]
    table = read_table(written((end * 2).join(lines), "a.txt"))
    assert table.column("text") == lines and list(table.rows) == [1, 3, 5, 7, 9]


@pytest.mark.parametrize(
    ("name", "opening", "line"),
    [
        ("a.conll", "", "{word}\t{tag}"),
        ("a.iob", "", "{word}  {tag} "),
        ("a.conll", "-DOCSTART- -X- -X- O\n\n", "{word} NN I-NP {tag}"),
        ("train.txt", "-DOCSTART- -X- -X- O\n\n", "{word} NN I-NP {tag}"),
        ("a.txt", "", "{word} {tag}"),
        ("a.conll", "# id 17 domain=en\n", "{word} _ _ {tag}"),
        ("a.iob2", "# sent_id = 1\n# text = O\n", "{index}\t{word}\t{tag}\t-\tann"),
        ("a.conll", "#\tnews\t[2009]\n", "{index}\t{word}\t{tag}\tO"),
    ],
)
def test_conll_files_give_a_row_for_each_sentence(name, opening, line):
    tokens = [["#", "New", "York", "#", '"'], ["#tag", "1", "is", "in", "Köln"]]
    tags = [["O", "B-LOC", "I-LOC", "O", "O"], ["B-ORG", "O", "O", "O", "B-LOC"]]
    sentences = [
        opening + "\n".join(line.format(index=n + 1, word=words[n], tag=marks[n]) for n in range(5))
        for words, marks in zip(tokens, tags, strict=True)
    ]
    table = read_table(written("\n\n".join(sentences), name))
    assert (table.values("tokens"), table.values("ner_tags")) == (tokens, tags)
    assert list(table.rows) == [opening.count("\n") + 1, 2 * opening.count("\n") + 7]


def test_squad_gives_a_row_for_each_question_and_keeps_the_offsets():
    answer = {"text": "Ann", "answer_start": 2}
    questions = [
        {"id": "1", "question": "Who?", "answers": [answer, answer]},
        {"id": "2", "question": "Why?", "answers": [], "plausible_answers": [answer], "is_impossible": True},
    ]
    squad = {"version": "v2.0", "data": [{"title": "A", "paragraphs": [{"context": "  Ann ran.", "qas": questions}]}]}
    table = read_table(written(json.dumps(squad), "a.json"))
    assert table.header == ["question", "context", "answers"] and table.column("context")[0][2:5] == "Ann"
    assert table.values("answers") == [{"text": ["Ann"] * 2, "answer_start": [2, 2]}, {"text": [], "answer_start": []}]
