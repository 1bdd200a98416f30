import json
from pathlib import Path

import pytest

from prunelab import InputError
from prunelab.data.chat import TOOLS_LEFT_OUT
from prunelab.data.tables import records
from tests.data.reading import lines, load, read, turns

ASKED = ['"Hamlet", in short?', "Say the word text"]


def user(content):
    return {"role": "user", "content": content}


FORMS = {
    "lines.txt": "\ufeff" + "\r\n\r\n".join(ASKED),
    "strings.json": json.dumps(ASKED),
    "wrapped.json": json.dumps({"prompts": ASKED}),
    "strings.jsonl": lines(*ASKED),
    "prompt.jsonl": lines(*({"Prompt": each} for each in ASKED)),
    "text.jsonl": lines(*({"text": each, "label": 1} for each in ASKED)),
    "mt-bench.jsonl": lines(*({"question_id": 8, "turns": [each, "Again."]} for each in ASKED)),
    "messages.jsonl": lines(*({"messages": [user(each)]} for each in ASKED)),
    "parts.jsonl": lines(*({"messages": [user([{"type": "text", "text": each}])]} for each in ASKED)),
    "sharegpt.json": json.dumps([{"conversations": [{"from": "human", "value": each}]} for each in ASKED]),
    "alpaca.json": json.dumps([{"instruction": each, "input": "", "output": "x"} for each in ASKED]),
    "unquoted.csv": "\n".join(["prompt", *ASKED]),
    "titled.csv": 'Prompts\n\nid;prompt\n1;"""Hamlet"", in short?"\n2;Say the word text',
    "questions.csv": "\n".join(["question", *ASKED]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_layout_gives_the_same_prompts(name):
    data = read(name, FORMS[name])
    assert (turns(data), data.questions) == ([[("user", each)] for each in ASKED], [])
    assert {each.source for each in data.prompts} == {name}


def test_earlier_turns_stay_and_the_last_reply_is_dropped():
    said = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"), ("human", "  x = 1"), ("gpt", "Bye")]
    data = read("c.jsonl", lines({"conversations": [{"from": who, "value": text} for who, text in said]}))
    assert turns(data) == [[("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "  x = 1")]]
    assert "last turn is dropped" in data.notes[0]


def test_alpacas_input_and_a_system_column_are_kept():
    data = read("a.csv", "system,instruction,input,output,topic\nBe brief.,Translate.,Hallo,Hello,t")
    assert turns(data) == [[("system", "Be brief."), ("user", "Translate.\n\nHallo")]]
    assert data.notes[-1] == "a.csv: columns that are not used: topic."


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "image_url", "image_url": {}}]), "it holds an image or another part that is not text"),
        ({"role": "narrator", "content": "x"}, "a message has an unknown role"),
        (user(" "), "the prompt is empty"),
    ],
)
def test_what_is_not_a_conversation_of_text_is_set_aside(message, cause):
    data = read("c.jsonl", lines({"messages": [user("a"), message]}, {"messages": [user("b")]}))
    assert (turns(data), data.notes) == ([[("user", "b")]], [f"c.jsonl: set aside, since {cause} (1 row: line 1)."])


@pytest.mark.parametrize(
    "exchange",
    [
        [
            {"role": "assistant", "content": "One moment.", "tool_calls": [{"id": "1"}]},
            {"role": "tool", "content": "4"},
        ],
        [
            {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, {"type": "tool_use"}]},
            user([{"type": "tool_result", "content": "4"}]),
        ],
        [{"from": "gpt", "value": "One moment."}, {"from": "function_call", "value": "{}"}],
    ],
    ids=["openai", "anthropic", "sharegpt"],
)
def test_a_log_with_tool_calls_keeps_its_text(exchange):
    log = [user("Stock?"), *exchange, {"role": "assistant", "content": "Four."}, user("Order one.")]
    data = read("c.jsonl", lines({"messages": [*log, {"role": "assistant", "tool_calls": [{"id": "2"}]}]}))
    assert turns(data) == [[("user", "Stock?"), ("assistant", "One moment.\n\nFour."), ("user", "Order one.")]]
    assert data.notes == [f"c.jsonl: {TOOLS_LEFT_OUT} (1 row: record 1)."]


def test_questions_beside_an_unknown_column_are_prompts_only_when_told():
    with pytest.raises(InputError, match=r"no answer among context, question, Lösung.*--columns.*--suite prompts"):
        read("q.csv", "context,question,Lösung\nAnna is here.,Who?,Anna")
    assert turns(load("q.csv", suite="prompts")) == [[("user", "Anna is here.\n\nWho?")]]
    assert turns(load("q.csv", columns={"prompt": "lösung"})) == [[("user", "Anna")]]
    assert len(load("builtin", suite="prompts").prompts) == 60


def test_prompts_are_refused_where_answers_are_needed():
    with pytest.raises(InputError, match="Prompts have no answers"):
        read("p.txt", "Say hi", suite="answers")


def test_ids_are_unique_over_the_run():
    Path("a.txt").write_text("x\ny")
    Path("b.jsonl").write_text(lines({"id": "1#4", "prompt": "z"}, {"id": 1, "prompt": "w"}))
    assert [each.id for each in load("a.txt", "b.jsonl").prompts] == ["1", "2", "1#4", "1#5"]


def test_limits(monkeypatch):
    with pytest.raises(InputError, match=r"line 1.*over the limit of 200,000 characters"):
        read("p.txt", "x" * 200_001)
    monkeypatch.setattr(records, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="more rows than the limit of 2"):
        read("p.txt", "a\nb\nc")


def test_chats_from_the_hub(hub):
    chat = [user("Hi"), {"role": "assistant", "content": "Hello"}]
    hub.put("org/chats", {"train": [{"prompt": ["Hi"], "messages": [chat]}]})
    data = load("org/chats")
    assert (turns(data), data.prompts[0].source) == ([[("user", "Hi")]], "org/chats")
