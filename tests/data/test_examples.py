"""Texts with labels, scores or targets."""

from pathlib import Path

import datasets
import openpyxl
import pytest

from prunelab import InputError
from prunelab.data.tables import records
from prunelab.data.tables.class_labels import HeadLabels
from prunelab.data.text import example_sources
from prunelab.data.text.examples import Example, load_examples
from prunelab.models.kinds.class_mapping import multi_hot

TWO = [Example("NA", None, "1"), Example("null, really", None, "0")]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def read(name, text, gold="label", /, **columns):
    return load_examples(write(name, text), gold, columns=columns)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,label\nNA,1\n"null, really",0\n'),
        ("a.csv", "\ufeffReview\r\n\r\n Review ;SENTIMENT\r\nNA;1,0\r\n;\r\nnull, really; 0.0\r\n"),
        ("a.csv", "text|label\nNA|1.00E+00\nnull, really|０\nTotal|1\n"),
        ("a.txt", "label\tsentence\n1\tNA\n0\tnull, really\n"),
        ("a.jsonl", '{"text": "NA", "label": 1.0}\n{"Text": "null, really", "label": 0}\n'),
        ("a.json", '{"data": [{"text": "NA", "class": 1}, {"text": "null, really", "class": "0"}]}'),
    ],
)
def test_any_form_gives_the_same_examples_and_fingerprint(name, text):
    data, clean = read(name, text), read("clean.tsv", "text\tlabel\nNA\t1\nnull, really\t0\n")
    assert (data.train, data.test, data.fingerprint) == ([], TWO, clean.fingerprint)


def test_a_workbook_with_the_users_own_names():
    book = openpyxl.Workbook()
    for row in (["Umfrage"], ["Satz", "Note", "Wer"], ["NA", 1.0, "a"], ["null, really", 0, "b"]):
        book.active.append(row)
    book.save("a.xlsx")
    assert load_examples("a.xlsx", "label", columns={"text": "satz", "gold": "Note"}).test == TWO
    data = load_examples("a.xlsx", "label", columns={"text": "Satz"})
    assert data.test[0].gold is None and "a.xlsx: columns that are not used: Note, Wer." in data.notes


def test_lines_pairs_scores_and_targets():
    assert read("a.txt", "text\n\nGood, 1\n").test == [Example("text"), Example("Good, 1")]
    assert read("a.csv", "Hypothesis,Premise,label\nb,a,-1\nd,c,1\n").test[0] == Example("a", "b", "-1")
    scored = read("a.csv", "query;passage;score\na;b;3,800\nc;d;−1e-1\n", "score")
    assert [each.gold for each in scored.test] == ["3.8", "-0.1"]
    assert read("a.csv", "source,target\na,1.0\n", "target").test == [Example("a", None, "1.0")]
    nested = read("a.jsonl", '{"t": {"de": "ja", "en": "yes"}}', "target", text="t.en", gold="t.de")
    assert nested.test == [Example("yes", None, "ja")]


def test_a_text_file_of_columns_with_no_header_is_refused():
    with pytest.raises(InputError, match="holds a tab, but there is no header"):
        read("a.txt", "ham\tSee you at six\nspam\tYou have won")


def test_rows_that_are_set_aside_are_counted_and_named():
    data = read("a.csv", "text,label\na,1\n,0\nb,\nc,\nd,0\n")
    assert [each.text for each in data.test] == ["a", "d"]
    assert data.notes == [
        "a.csv: set aside, since a text is empty (1 row: line 3).",
        "a.csv: set aside, since the label is empty (2 rows: line 4; line 5).",
    ]


@pytest.mark.parametrize(
    ("text", "gold", "columns", "message"),
    [
        ("text,review,label\na,b,1", "label", {}, "text, review could be the text.*--columns"),
        ("text,label,category\na,1,b", "label", {}, "label, category could be the gold.*--columns"),
        ("text,premise,hypothesis\na,b,c", "label", {}, "could be the text.*second=NAME"),
        ("text,text,label\na,b,1", "label", {}, "two columns are called text"),
        ("Satz,Note\na,1", "label", {}, "no header.*--columns"),
        ("Satz,Note\na,1", "label", {"text": "Satz", "gold": "Not"}, "no column 'Not', only Satz, Note"),
        ("text\na", "label", {"answer": "x"}, "--columns.*answer"),
        ("text,label\n", "label", {}, "holds no texts"),
        ("text,score\na,1\nb,nan", "score", {}, "line 3: the score 'nan'"),
        ("text,score\na,1e999", "score", {}, "not a finite number"),
        ("text;score\na;1.5\nb;1,234", "score", {}, "line 3.*thousands"),
        ("text\n" + "a\n" * 11, "label", {}, "limit of 10"),
    ],
)
def test_what_is_refused_names_the_cause(text, gold, columns, message, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROWS", 10)
    with pytest.raises(InputError, match=message):
        read("a.csv", text, gold, **columns)


@pytest.mark.parametrize("hidden", ["Satz\tNote\nc\t-1\n", "index\tSatz\n0\tc\n"])
def test_a_labelled_dev_split_is_preferred_to_a_hidden_test_split(hidden):
    write("set/train.tsv", "Satz\tNote\na\t1\n")
    write("set/Dev.tsv", "Satz\tNote\nb\t0\n")
    write("set/test.tsv", hidden)
    data = load_examples("set", "label", columns={"text": "Satz", "gold": "Note"})
    assert (data.train, data.test) == ([Example("a", None, "1")], [Example("b", None, "0")])
    assert data.notes == ["set: the examples come from train.tsv and Dev.tsv, and not from test.tsv."]


def test_a_hub_set_gives_its_class_names_also_offline_and_as_a_folder(hub, monkeypatch):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    shards = {
        "train": [{"text": ["a", "b"], "label": [0, 1]}, {"text": ["c", "d"], "label": [1, 0]}],
        "validation": [{"text": ["e", "f"], "label": [1, -1]}],
        "test": [{"text": ["g"], "label": [-1]}],
    }
    hub.put("org/glue", shards, features, config="sst")
    data = load_examples("org/glue:sst", "label")
    assert (len(data.train), data.test) == (4, [Example("e", None, "yes")])
    assert load_examples(str(hub.folder("org/glue")), "label").fingerprint == data.fingerprint
    hub.go_offline()
    assert load_examples("org/glue:sst", "label") == data
    monkeypatch.setattr(example_sources, "HUB_ROWS", 2)
    assert [each.text for each in load_examples("org/glue:sst", "label").train] == ["a", "c"]


def test_sst2_and_stsb(real_data):
    sst2, stsb = load_examples(str(real_data / "sst2"), "label"), load_examples(str(real_data / "stsb"), "score")
    assert (len(sst2.train), len(sst2.test), len(stsb.train), len(stsb.test)) == (6920, 872, 0, 1500)
    assert stsb.test[1] == Example("A young child is riding a horse.", "A child is riding a horse.", "4.75")
    assert sst2.notes + stsb.notes == []


def labels(name, text, head):
    return [each.labels for each in load_examples(write(name, text), "label", head=head).test]


@pytest.mark.parametrize(
    ("written", "outputs", "kept"),
    [
        ("1 n/a 0", "LABEL_0 LABEL_1", "1 0"),
        ("0 -1 1 2", "yes maybe no", "0 1 2"),
        ("yes - no", "yes maybe no", "yes no"),
        ("-1 0 1", "LABEL_0 LABEL_1 LABEL_2", "-1 0 1"),
        ("EU NA", "EU NA SA", "EU NA"),
        ("+ -", "LABEL_0 LABEL_1", "+ -"),
        ("spam Spam SPAM. ham spam", "spam ham", "spam spam spam ham spam"),
        ("a A", "A a", "a A"),
    ],
)
def test_the_model_decides_which_labels_are_classes(written, outputs, kept):
    rows = "".join(f"text {number},{label}\n" for number, label in enumerate(written.split()))
    assert labels("t.csv", "text,label\n" + rows, HeadLabels(outputs.split())) == [(each,) for each in kept.split()]


def test_a_class_is_spelt_one_way_in_all_splits_and_a_note_says_so():
    write("set/train.csv", "text,label\na,Urgent\nb,Urgent\nc,later")
    write("set/test.csv", "text,label\nd,urgent\ne,-")
    data = load_examples("set", "label", head=HeadLabels(["LABEL_0", "LABEL_1"]))
    assert data.test == [Example("d", None, "Urgent")]
    assert data.notes == [
        "set/test.csv: the label 'urgent' is read as 'Urgent' (1 row: line 2).",
        "set/test.csv: set aside, since the label '-' stands for none (1 row: line 3).",
    ]


TAGS = HeadLabels(["bug", "user interface", "docs"], is_multi_label=True)


@pytest.mark.parametrize(
    "cells",
    [
        ("bug|docs", "", "user interface"),
        ("bug, docs", "", "user interface"),
        ("docs bug", "", "User Interface"),
        ("['bug', 'docs']", "[]", "['user interface']"),
        ("['bug' 'docs']", "[]", "['user interface']"),
        ("0,2", "", "1.0"),
        ("[0 2]", "[]", "[1]"),
        ("[1, 3]", "[]", "[2]"),
        ("[1.0, 0.0, 1.0]", "[0, 0, 0]", "[0, 1, 0]"),
    ],
)
def test_several_labels_in_a_cell(cells):
    rows = "".join(f"text {number}\t{cell}\n" for number, cell in enumerate(cells))
    found = multi_hot(TAGS.labels, labels("t.tsv", "text\ttags\n" + rows, TAGS), "t.tsv")
    assert found.tolist() == [[True, False, True], [False, False, False], [False, True, False]]


def test_several_labels_in_lists_in_columns_and_as_declared_classes():
    expected = [("bug", "docs"), ()]
    rows = '{"text": "a", "labels": ["bug", "docs"]}\n{"text": "b", "labels": []}\n{"text": "c", "labels": null}'
    assert labels("a.jsonl", rows, TAGS) == expected
    assert labels("a.csv", "id,comment_text,bug,user_interface,Docs\n7,a,1,0,1\n8,b,0,0,0", TAGS) == expected
    kinds = {"text": datasets.Value("string"), "labels": datasets.List(datasets.ClassLabel(names=TAGS.labels))}
    datasets.Dataset.from_dict({"text": ["a", "b"], "labels": [[0, 2], []]}, datasets.Features(kinds)).to_parquet(
        "a.parquet"
    )
    assert [each.labels for each in load_examples("a.parquet", "label", head=TAGS).test] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gj04\t1\t\tIt rained.\nbc01\t0\t*\tRained it.\n", Example("Rained it.", None, "0")),
        ('\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t5\t6\t"Go\tStop"\n', Example('"Go', 'Stop"', "1")),
        ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\tWhy?\tHow?\t0\n", Example("Why?", "How?", "0")),
        ("index\tquestion\tsentence\tlabel\n0\tWho?\tAda.\tentailment\n", Example("Who?", "Ada.", "entailment")),
        (
            "index\tgenre\tsentence1_parse\tsentence1\tsentence2\tlabel1\tgold_label\n0\tx\t(S)\ta\tb\tneutral\tentailment\n",
            Example("a", "b", "entailment"),
        ),
    ],
    ids=["cola", "mrpc", "qqp", "qnli", "mnli"],
)
def test_the_layouts_of_glue(text, expected):
    assert read("dev.tsv", text).test[-1] == expected


def test_quotes_join_lines_of_a_tsv_only_where_these_are_no_rows():
    assert read("a.tsv", 'label\ttext\n1\t"So it\n0\tgoes\n1\ton"\n').test[::2] == [
        Example('"So it', None, "1"),
        Example('on"', None, "1"),
    ]
    assert read("a.tsv", 'label\ttext\n1\t"So it\ngoes"\n0\t"a\tb"\n').test == [
        Example("So it\ngoes", None, "1"),
        Example("a\tb", None, "0"),
    ]


def test_a_retrieval_set_is_read_as_its_judged_pairs():
    write("set/corpus.jsonl", '{"_id": "7", "title": "Tides", "text": "They turn."}\n{"_id": 8, "text": "Rain."}\n{')
    write("set/queries.jsonl", '{"_id": "q", "text": "When?"}')
    write("set/qrels/dev.tsv", "query-id\tcorpus-id\tscore\nq\t7\t2\nq\t8\t0\nq\t9\t1\n")
    data = load_examples("set", "score")
    assert data.test == [Example("When?", "Tides They turn.", "2"), Example("When?", "Rain.", "0")]
    assert "its ids name no text" in data.notes[0]
    write("set/qrels/dev.tsv", "query-id\tcorpus-id\tscore\nq\t8\t1\n")
    assert load_examples("set", "score").test == [Example("When?", "Rain.")]
