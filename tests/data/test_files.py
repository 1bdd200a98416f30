"""Kinds of file, their names, and bad rows among good ones."""

import datetime
import gzip
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from prunelab import InputError
from prunelab.data.questions import sources
from prunelab.data.tables import records, separated
from tests.data.reading import golds, lines, load, questions, read

ROWS = [{"question": "Agent?", "answer": "007"}, {"question": "Größe?", "answer": "1,5"}]


def save_as_each_kind(rows):
    Path("q.jsonl.gz").write_bytes(gzip.compress(lines(*rows).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "q.parquet")
    book = openpyxl.Workbook()
    for row in [list(rows[0]), *(list(each.values()) for each in rows)]:
        book.active.append(row)
    book.save("q.xlsx")


@pytest.mark.parametrize("name", ["q.jsonl.gz", "q.parquet", "q.xlsx"])
def test_packed_files_are_read_limited_and_refused_when_damaged(name, monkeypatch):
    save_as_each_kind(ROWS)
    assert [(each.question, *each.answers) for each in questions(load(name))] == [tuple(r.values()) for r in ROWS]
    Path(name).write_bytes(Path(name).read_bytes()[:-9])
    with pytest.raises(InputError, match=name):
        load(name)
    for module in (records, sources, separated):
        monkeypatch.setattr(module, "MAX_FILE_MIB", 1)
    save_as_each_kind([{"question": "x" * 30_000, "answer": "a"} | {"id": f"{n:030000}"} for n in range(40)])
    with pytest.raises(InputError, match="once unpacked, is larger than the limit of 1 MiB"):
        load(name)


def test_a_workbooks_cells_are_read_as_they_are_shown():
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Quiz")
    sheet.append(["question", "answer"])
    for value, form in [(4.0, "General"), (0.5, "0%"), (7, "000"), (1.5, "0.00"), (datetime.date(1969, 7, 20), None)]:
        sheet.append(["q", value])
        if form:
            sheet.cell(sheet.max_row, 2).number_format = form
    book.save("q.xlsx")
    data = load("q.xlsx")
    assert golds(data) == ["4", "50%", "007", "1.50", "1969-07-20"]
    assert "q.xlsx: the sheet Quiz is read, and not Sheet." in data.notes


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("q.csv", "question,answer\nq,a\n,b\nr,c", "the question is empty (1 row: line 3)"),
        ("q.csv", "question,answer\nq,a\nHow much?,1,5\nr,c", "3 cells stand under 2 headers (1 row: line 3)"),
        (
            "q.jsonl",
            '{"question":"q","answer":"a"}\n{"que\n{"question":"r","answer":"c"}',
            "it is not valid JSON (1 row: line 2)",
        ),
        (
            "q.jsonl",
            lines({"question": "q", "answer": "a"}, None, {"question": "r", "answer": "c"}),
            "it is no record (1 row: line 2)",
        ),
    ],
)
def test_one_bad_row_is_set_aside_counted_and_named(name, text, cause):
    data = read(name, text)
    assert ([each.id for each in questions(data)], golds(data)) == (["1", "3"], ["a", "c"])
    assert data.notes == [f"{name}: set aside, since {cause}."]


def test_many_rows_of_a_kind_get_one_note():
    data = read("q.csv", "question,answer\nq,a\n" + ",b\n" * 1200)
    assert data.notes == [
        "q.csv: set aside, since the question is empty (1,200 rows: line 3; line 4; line 5 and 1,197 more)."
    ]


def test_a_passage_named_text_is_kept_and_unused_columns_are_named():
    data = read("q.csv", "text,question,answer,topic,x\nAnna lives in Paris.,Where?,Paris,t,1")
    assert (questions(data)[0].passage, questions(data)[0].options) == ("Anna lives in Paris.", ())
    assert data.notes == [
        "q.csv: taken by their names: text as the passage.",
        "q.csv: columns that are not used: topic, x.",
    ]


def test_no_row_is_lost_to_a_repeated_id():
    data = read("q.csv", "id,question,answer\na#3,q,x\na,r,y\na,s,z")
    assert [(each.id, *each.answers) for each in questions(data)] == [("a#3", "x"), ("a", "y"), ("a#4", "z")]


@pytest.mark.parametrize(
    ("name", "question", "language"),
    [
        ("faq_with_id.csv", "Who?", "und"),
        ("say_hi.csv", "Who?", "und"),
        ("grade_4th.csv", "Who?", "und"),
        ("faq.id.csv", "Siapa?", "id"),
        ("faq_hi.csv", "कौन?", "hi"),
        ("faq-de.csv", "Wer?", "de"),
    ],
)
def test_a_word_in_a_files_name_is_not_always_a_language(name, question, language):
    assert read(name, f"question,answer\n{question},Anna").questions[0].language == language


def test_sources_get_short_distinct_names(tmp_path):
    paths = [tmp_path / each for each in ("a/x/q.csv", "b/x/q.csv", "c/q.csv", "c/r.csv")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("question,answer\nq,a")
    assert [each.source for each in questions(load(*paths))] == ["a/x/q.csv", "b/x/q.csv", "c/q.csv", "r.csv"]


def test_each_file_has_its_own_encoding():
    for name, encoding in (("a.csv", "cp1252"), ("b [1].csv", "utf-16"), ("c.csv", "utf-8")):
        Path(name).write_text("question,answer\nq,Größe", encoding=encoding)
    assert golds(load("a.csv", "b [1].csv", "c.csv", encoding="a.csv=cp1252,b [1].csv=utf-16")) == ["Größe"] * 3


def test_half_of_a_surrogate_pair_reaches_no_question_and_no_note():
    data = read("q.jsonl", lines(*ROWS, {"question": "\ud83d", "answer": "a", "x\ud83d": 1}))
    assert golds(data) == ["007", "1,5"]
    assert "\n".join(data.notes).encode().count(b"\\u") == 2


def test_a_row_that_lacks_its_passage_is_named():
    data = read("q.csv", "context,question,answer\nAnna sings.,Who?,Anna\n,What?,a song")
    assert data.notes == ["q.csv: asked without a passage, though other rows have one (1 row: line 3)."]


def test_an_empty_json_file_is_called_empty():
    with pytest.raises(InputError, match="holds no question"):
        read("q.json", "\n")
