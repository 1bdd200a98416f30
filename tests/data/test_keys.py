"""Answers beside options: a key never becomes a gold text."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunelab import InputError
from prunelab.data.questions.probe import load_sources
from prunelab.data.questions.sources import ReadSettings
from prunelab.evaluate.splits import calibration_passages
from tests.data.reading import golds, lines, load, questions, read

TOWNS = ["Rome", "Oslo", "Paris", "Bern"]


def keyed(*answers, options=TOWNS):
    return lines(*({"question": f"q{n}", "choices": options, "answer": each} for n, each in enumerate(answers)))


@pytest.mark.parametrize("key", ["C", "c", "(C)", "C)", "C.", "Option C", "answer: c", "C) Paris", "paris", "option_c"])
@pytest.mark.parametrize("stem", ["", "Answer ", "option_"])
def test_a_key_however_it_is_written(key, stem):
    header = ",".join(stem + letter for letter in "ABCD")
    (question,) = questions(read("q.csv", f"Question,{header},Correct Answer\nq,Rome,Oslo,Paris,Bern,{key}"))
    assert (question.answers, list(question.options)) == (("Paris",), TOWNS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("question,A,B,C,D,answer\nq,3,4,5,6,B\nr,9,10,11,12,B", ["4", "10"]),
        ("question,choice0,choice1,choice2,answer\nq,cat,cow,dog,2", ["dog"]),
        ("question,choice1,choice2,choice3,answer\nq,cat,cow,dog,2", ["cow"]),
        ("question,choice1,choice2,choice3,answer\nq,cat,cow,dog,2\nr,cat,cow,dog,0", ["dog", "cat"]),
        ("question,A,B,C,answer\nq,cat,,dog,C", ["dog"]),
        ("question,C,B,A,answer\nq,cat,cow,dog,A", ["dog"]),
        ("question,A,B,answer\nq,cat,dog,0.00\nr,cow,hen,1.00\nTotal,,,1", ["cat", "hen"]),
        ("question,answer1,answer2,answer\nq,cat,dog,2", ["dog"]),
        ("My quiz\n\nq,cat,dog,B\nr,cow,hen,A", ["dog", "cow"]),
        ("question,A,B,C,answer\nq,B,C,A,B\nr,cat,cow,dog,A", ["C", "cat"]),
        ("question,A,B,C,answer\nq,B,C,A,B\nr,cat,cow,dog,cow", ["B", "cow"]),
        ("question,A,B,C,answer\nq,3,2,1,1\nr,7,8,9,8", ["1", "8"]),
        ("question,A,B,C,answer\nq,3,2,1,1\nr,7,8,9,3", ["3", "9"]),
        ("question,A,B,answer\nq,1,-1,-1\nr,7,8,8", ["-1", "8"]),
        ("question,answer,distractors\nq,C,B12|K2|D3", ["C"]),
        ("question,answer,distractor1,distractor2\nq,2,5,6", ["2"]),
        ("question,answer,options\nq,Paris,Rome|Oslo|Bern", ["Paris"]),
        ("question,answer,options\nq,B,A) Rome|B) Oslo", ["Oslo"]),
        ('question,answer,options\nq,Oslo,"Rome, Oslo"', ["Oslo"]),
        ('question,answer,options\nq,B,"{""A"": ""Rome"", ""B"": ""Oslo""}"', ["Oslo"]),
    ],
)
def test_the_column_or_the_labels_settle_a_key(text, expected):
    assert golds(read("q.csv", text)) == expected


@given(st.integers(2, 12), st.lists(st.integers(0, 11), max_size=5), st.sampled_from(["letter", "0", "1", "text"]))
def test_any_number_of_options_under_any_kind_of_key(tmp_path_factory, count, places, kind):
    options, places = [f"town, {n}x" for n in range(count)], [0, count - 1, *(each % count for each in places)]
    keys = {"letter": "ABCDEFGHIJKL", "0": range(12), "1": range(1, 13), "text": options}[kind]
    rows = [[f"q{n}", *options, keys[place]] for n, place in enumerate(places)]
    csv.writer(text := io.StringIO()).writerows([["question", *"ABCDEFGHIJKL"[:count], "answer"], *rows])
    data = read(tmp_path_factory.getbasetemp() / "keys.csv", text.getvalue())
    assert [(each.answers, list(each.options)) for each in questions(data)] == [
        ((options[n],), options) for n in places
    ]


@pytest.mark.parametrize("text", [keyed(2), keyed(0, 4), keyed(0, 0, 1, 4), keyed(2, options=["4", "2", "1", "0"])])
def test_a_number_that_nothing_settles_is_refused(text):
    with pytest.raises(InputError, match=r"--answer-key text\|from-0\|from-1"):
        read("q.jsonl", text)


@pytest.mark.parametrize(("flag", "gold"), [("from-0", "Paris"), ("from-1", "Oslo"), ("text", "2")])
def test_the_flag_settles_it_for_calibration_too(flag, gold):
    assert golds(read("q.jsonl", keyed(2, ""), answer_key=flag)) == [gold]
    data = load_sources(["q.jsonl"], ReadSettings(answer_key=flag))
    ((question,),) = calibration_passages(data, 128, 0, (), (notes := []).append)
    assert (question.answers, notes[-1]) == ((gold,), "q.jsonl: set aside, since there is no answer (1 row: line 2).")


def test_a_key_to_no_option_and_a_withheld_label_are_set_aside():
    data = read("q.jsonl", keyed("A", "B", "D", "F", -1, None))
    assert (golds(data), data.questions[0].unanswerable) == (["Rome", "Oslo", "Bern"], 2)
    assert data.notes == [
        "q.jsonl: set aside, since the answer names none of the options (1 row: line 4).",
        "q.jsonl: set aside, since there is no answer (2 rows: line 5; line 6).",
    ]
    with pytest.raises(InputError, match=r"no question with an answer.*--suite prompts"):
        read("q.jsonl", keyed(-1, -1))
    with pytest.raises(InputError, match="names none of the options"):
        read("q.jsonl", keyed("A,C", "F"))


def test_keys_whose_options_were_not_found_are_refused_until_they_are_named():
    Path("q.csv").write_text("question,left,right,answer\nq,cat,dog,B\nr,cow,hen,A")
    with pytest.raises(InputError, match="looks like a key, but no options were found among left, right"):
        load("q.csv")
    assert golds(load("q.csv", columns={"options": "left+right"})) == ["dog", "cow"]
    assert golds(load("q.csv", answer_key="text")) == ["B", "A"]


def test_a_comma_belongs_to_an_option_where_the_column_has_another_separator():
    data = read("q.csv", 'Question,Best Answer,Incorrect Answers\nq,A dog,A cat; A hen\nr,Rock,"Yes, cheese"')
    assert [each.options for each in questions(data)] == [("A cat", "A hen"), ("Yes, cheese",)]


def test_further_answers_are_not_offered_as_wrong_options():
    data = read("q.csv", "question,answer,answer1,answer2\nq,USA,America,the States")
    assert (questions(data)[0].options, data.notes) == ((), ["q.csv: columns that are not used: answer1, answer2."])


def test_only_a_repeated_gold_is_removed():
    data = read("q.jsonl", keyed("C", options=["I only", "I and II", "I", "I", "i"]))
    assert questions(data)[0].options == ("I only", "I and II", "I", "i")
    assert "repeats the answer" in data.notes[0]


@pytest.mark.parametrize("pair", [(True, False), ("Yes", "no."), ("TRUE", "FALSE")])
def test_yes_and_no_are_two_options(pair):
    data = read("q.jsonl", lines(*({"question": "q", "passage": "p", "answer": each} for each in pair)))
    assert [(each.answers, each.options) for each in questions(data)] == [((g,), ("yes", "no")) for g in ("yes", "no")]


def test_a_lone_no_among_other_answers_is_a_text():
    data = read("q.csv", "question,answer\nNobelium?,No\nIron?,Fe\nGold?,Au")
    assert (golds(data), questions(data)[0].options) == (["No", "Fe", "Au"], ())
