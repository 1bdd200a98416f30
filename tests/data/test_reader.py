"""The one reader of tables, against the standard library's writers."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest

from prunelab.data.notes import Notes
from prunelab.data.tables.reader import file_records
from prunelab.data.tables.separated import header_naming
from prunelab.errors import InputError
from tests.data.reading import lines, load, read, turns

ROWS = [{"text": 'a, "b"; c', "label": "007"}, {"text": "Größe|\nzwei", "label": "1,5"}]


def separated(delimiter):
    writer = csv.DictWriter(file := io.StringIO(), list(ROWS[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return "\ufeffA title\r\n\r\n" + file.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("t.csv", separated(delimiter)) for delimiter in ",;\t|"),
        ("T.CSV.gz", separated(";")),
        ("t.json", json.dumps({"version": 1, "data": ROWS}, indent=1)),
        ("t.txt", lines(*ROWS)),
        ("t.txt", "{damaged\n" + lines(*ROWS)),
    ],
)
def test_each_form_of_a_table_gives_the_rows_that_were_written(name, text):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    records = file_records(Path(name), "utf-8", [header_naming({"text", "label"}, 2)], Notes(name, name))
    assert [dict(record.pairs) for record in records if not record.fault] == ROWS


def test_a_prompt_that_begins_with_a_brace_is_no_json():
    assert turns(read("p.txt", "{name}, say hi\nName a colour")) == [
        [("user", "{name}, say hi")],
        [("user", "Name a colour")],
    ]


@pytest.mark.parametrize("name", ["p.txt", "p.txt.gz"])
def test_utf_16_without_a_byte_order_mark_is_refused_until_its_encoding_is_named(name):
    data = "Say hi\nName a colour".encode("utf-16-le")
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    with pytest.raises(InputError, match="is not utf-8 text"):
        load(name)
    assert turns(load(name, encoding="utf-16-le")) == [[("user", "Say hi")], [("user", "Name a colour")]]
