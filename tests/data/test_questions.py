import json
from pathlib import Path

import datasets
import pytest

from prunelab import InputError
from prunelab.data.questions.probe import load_sources
from prunelab.data.questions.sources import ReadSettings

ROWS = [("Agent 007, of London.", "Which agent?", "007"), ("It holds 1,5 litres.", "How much?", "1,5")]
ROWS += [("Code: NA", "Which code?", "NA"), ('He said "None".\nThen left.', "What was said?", "None")]


def read(name, text, saved_as="utf-8", **options):
    Path(name).write_bytes(text.encode(saved_as))
    (questions,) = load_sources([name], ReadSettings(**options)).questions
    return questions


def triples(questions):
    return [(each.passage, each.question, *each.answers) for each in questions.questions]


def table(delimiter=",", header=("passage", "question", "answer"), end="\n"):
    quoted = [['"' + cell.replace('"', '""') + '"' for cell in row] for row in ROWS]
    return "".join(delimiter.join(row) + end for row in [header, *quoted])


def squad(**extra):
    paragraphs = [
        {"context": p, "qas": [{"id": q, "question": q, "answers": [{"text": a}]} | extra]} for p, q, a in ROWS
    ]
    return {"data": [{"title": "t", "paragraphs": paragraphs}]}


LINES = [json.dumps({"Context": p, "Question": q, "answers": {"text": [a]}}) for p, q, a in ROWS]
FORMS = {
    "plain.csv": table(),
    "windows.csv": "\ufeff" + table(";", end="\r\n\r\n"),
    "tabs.tsv": table("\t", (" Context", "QUESTION ", "Answers")),
    "titled.CSV": "My questions, 2026\n,,\n" + table() + ",,\n",
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(LINES),
    "lines.json": "\n".join(LINES),
    "list.json": f"[{','.join(LINES)}]",
    "squad.json": json.dumps(squad(), indent=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(name):
    assert triples(read(name, FORMS[name])) == ROWS


def test_columns_and_encoding_can_be_named():
    text, columns = (
        table(header=("Text", "Frage", "Lösung")),
        {"passage": "text", "question": "Frage", "answer": "Lösung"},
    )
    assert triples(read("de.csv", text, "utf-16", columns=columns, encoding="utf-16")) == ROWS
    with pytest.raises(InputError, match="--encoding"):
        read("de.csv", text, "cp1252", columns=columns)


def test_json_numbers_keep_their_digits_and_tsv_quotes_stay():
    assert triples(read("n.jsonl", '{"question": "Price?", "answer": 1.50}')) == [("", "Price?", "1.50")]
    assert triples(read("q.tsv", 'question\tanswer\n"Hamlet" is by?\tShakespeare\n')) == [
        ("", '"Hamlet" is by?', "Shakespeare")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "question,A,B,C,D,answer\nq,x1,y1,z1,w1,B",
        "question,options,answer\nq,x1|y1|z1|w1,y1",
        'question;choices;answer\nq;["x1","y1","z1","w1"];b',
    ],
)
def test_a_files_own_options(text):
    (question,) = read("o.csv", text).questions
    assert (question.options, question.answers) == (("x1", "y1", "z1", "w1"), ("y1",))


def test_unanswerable_questions_are_set_aside_and_counted():
    data = squad()
    data["data"][0]["paragraphs"][0]["qas"] += [{"id": "x", "question": "?", "answers": [], "is_impossible": True}]
    questions = read("v2.json", json.dumps(data))
    assert (len(questions.questions), questions.unanswerable) == (4, 1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "question,answer\nq,a\nHow much?,1,5\n", r"a.csv, line 3: 3 cells.*quotes"),
        ("a.csv", 'question,answer\n"open,a\nq,b\n', "line 2.*Close the quote"),
        ("a.csv", "question,answer,gold\nq,a,b\n", "line 2: two columns.*--columns"),
        ("a.csv", "frage,antwort\nq,a\n", "--columns"),
        ("a.csv", "question,answer\n", "no question"),
        ("a.jsonl", '{"question": "q", "answer": "a"}\n{"question": \n', "line 2: it is not valid JSON"),
        ("a.jsonl", '{"question": "q", "options": ["a", "b", "c", "d"], "answer": 1}', "from 0 or from 1"),
        ("a.json", "[" * 100_000, "too deeply"),
        ("a.csv", f"passage,question,answer\n{'x' * 300_000},q,a", "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_or_broken_gets_its_line_and_a_remedy(name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


def test_hub_sets_by_name_in_the_hubs_schema(hub):
    def row(name):
        return {"id": name, "context": "c", "question": name, "answers": {"text": ["a", "b"], "answer_start": [0, 0]}}

    sets = {
        ("google/xquad", "xquad.en"): [row("1")],
        ("google/xquad", "xquad.de"): [row("2")],
        ("google-research-datasets/tydiqa", "secondary_task"): [row("swahili-1-0"), row("telugu-2-0")],
    }
    for (name, config), rows in sets.items():
        hub.put(name, {"validation": [datasets.Dataset.from_list(rows).to_dict()]}, config=config)
    found = [
        (each.language, each.questions[0].id, each.questions[0].answers)
        for each in load_sources(["xquad:en,de", "tydiqa:sw"]).questions
    ]
    assert found == [("en", "1", ("a", "b")), ("de", "2", ("a", "b")), ("sw", "swahili-1-0", ("a", "b"))]
    with pytest.raises(InputError, match="no language 'sw'"):
        load_sources(["xquad:sw"])


def test_the_real_files(real_data):
    sets = load_sources(
        [str(real_data / "xquad/xquad.zh.json"), str(real_data / "tydiqa/tydiqa-goldp-dev-bengali.json")]
    ).questions
    assert [(each.language, len(each.questions)) for each in sets] == [("zh", 1190), ("bn", 113)]
    assert not any("\ufeff" in question.passage for question in sets[0].questions)
