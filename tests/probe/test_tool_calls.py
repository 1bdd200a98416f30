import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunelab.data.questions.general import general_prompts
from prunelab.data.questions.probe import load_sources
from prunelab.evaluate.prompts import Prompter
from prunelab.evaluate.questions.thinking import split_thinking
from prunelab.evaluate.questions.tool_calls import calls_in
from prunelab.results.chat import ToolCall, call_outcome
from tests import tiny

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "metric": {"type": "boolean"}}
PROPERTIES = {name: kind | {"description": name} for name, kind in PROPERTIES.items()}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "get_weather", "description": "Look", "parameters": SCHEMA}}
ARGUMENTS = {"city": "São Paulo, 12", "days": 3, "metric": True}
USER = {"role": "user", "content": "Weather?"}
FAMILIES = [
    *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen3-Coder", "ibm-granite-granite-4.0", "GLM-4.6", "MiniMax-M2"),
    *(
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Mistral-Small-3.2-24B-Instruct-2506",
    ),
    *("openai-gpt-oss-120b", "google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V3.1", "moonshotai-Kimi-K2"),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_read_back_as_each_familys_template_writes_it(family, real_templates):
    tokenizer = tiny.tokenizer(real_templates[family])
    call = {"id": "call00100", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
    text = tokenizer.apply_chat_template(
        [USER, {"role": "assistant", "content": "", "tool_calls": [call]}], tokenize=False
    )
    assert calls_in(text.rpartition("Weather?")[2], [TOOL]) == [
        ToolCall(name="get_weather", arguments=ARGUMENTS, valid=True)
    ]


@pytest.mark.parametrize(
    ("text", "arguments", "valid"),
    [
        ('[get_weather(city="Oslo", metric=True)]', {"city": "Oslo", "metric": True}, True),
        ('{"arguments": {"city": "Oslo"}, "name": "get_weather"}', {"city": "Oslo"}, True),
        ('<tool_call>{"name": "get_weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}', {"city": "Oslo"}, True),
        ('<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"</tool_call>', None, False),
        ('<tool_call>{"name": "get_weather", "arguments": {"days": 2}}', {"days": 2}, False),
        ('<tool_call>{"name": "get_weather", "arguments": {"city": 7}}', {"city": 7}, False),
        ('<tool_call>{"name": "get_weather", "arguments": {"city": "a", "x": 1}}', {"city": "a", "x": 1}, False),
        ('<tool_call>{"name": "invented", "arguments": {"city": "a"}}', {"city": "a"}, False),
        ("[get_weather(city=__import__('os'))]", None, False),
    ],
)
def test_arguments_are_valid_only_if_they_follow_the_schema(text, arguments, valid):
    assert [(call.arguments, call.valid) for call in calls_in(text, [TOOL])] == [(arguments, valid)]


@pytest.mark.parametrize(
    "text", ["I could use get_weather for that.", '{"name": "Priya", "age": 34}', "Give me a call: 12"]
)
def test_talk_of_a_tool_is_no_call(text):
    assert calls_in(text, [TOOL]) == []


PIECES = [
    "<tool_call>",
    "</tool_call>",
    '"name": "',
    "get_weather",
    "<function=",
    "{",
    "}",
    '"',
    "[",
    "(",
    ")]",
    "call:",
    "a:",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_whatever_a_broken_model_writes_equals_itself(text):
    calls = calls_in(text, [TOOL])
    assert call_outcome(calls, calls, is_same_text=True) == ("same call" if calls else "no call in either")


def test_two_calls_that_cannot_be_read_are_not_taken_for_equal():
    cut = calls_in('{"name": "get_weather", "arguments": {"city": "Os', [TOOL])
    assert call_outcome(cut, cut, is_same_text=False) == "invalid arguments"


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("", "<think>\nhm 3\n</think>\n\n4", ("hm 3", "4")),
        ("<think>\n", "hm 3</think>4", ("hm 3", "4")),
        ("<think>\n", "hm 3, or 4", ("hm 3, or 4", "")),
        ("", "[THINK]hm[/THINK]4", ("hm", "4")),
        ("", "<|channel|>analysis hm<|end|><|start|>assistant<|channel|>final<|message|>4", ("hm", "4")),
        ("", "It is 4.", (None, "It is 4.")),
    ],
)
def test_reasoning_that_is_never_closed_has_no_final_answer(prompt, reply, expected):
    assert split_thinking(prompt, reply) == expected


OSLO = {"name": "get_weather", "arguments": {"city": "Oslo"}}
LOGGED = OSLO | {"arguments": '{"city": "Oslo"}'}
LATER = [{"role": "assistant", "content": "Cold."}, {"role": "user", "content": "Again?"}]
LOGS = {
    "openai": {
        "tools": [TOOL],
        "messages": [
            *(USER, {"role": "assistant", "content": None, "tool_calls": [{"id": "x", "function": LOGGED}]}),
            *({"role": "tool", "tool_call_id": "x", "content": "-3"}, *LATER),
            {"role": "assistant", "tool_calls": [{"id": "y", "function": LOGGED}]},
        ],
    },
    "openai-functions": {
        "functions": [TOOL["function"]],
        "messages": [
            *(USER, {"role": "assistant", "function_call": LOGGED}, {"role": "function", "content": "-3"}, *LATER),
            {"role": "assistant", "function_call": LOGGED},
        ],
    },
    "anthropic": {
        "tools": [{"name": "get_weather", "description": "Look", "input_schema": SCHEMA}],
        "messages": [
            USER,
            (
                USE := {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "x", "name": "get_weather", "input": {"city": "Oslo"}}],
                }
            ),
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "x", "content": [{"type": "text", "text": "-3"}]}],
            },
            *(*LATER, USE),
        ],
    },
    "sharegpt": {
        "Tools": json.dumps([TOOL["function"]]),
        "conversations": [
            {"from": role, "value": text}
            for role, text in zip(
                ("human", "function_call", "observation", "gpt", "human", "function_call"),
                ("Weather?", json.dumps(OSLO), "-3", "Cold.", "Again?", json.dumps(OSLO)),
                strict=True,
            )
        ],
    },
}


@pytest.mark.parametrize("layout", LOGS)
def test_a_log_is_asked_before_each_of_its_calls_in_any_layout(layout, tmp_path):
    (file := tmp_path / "log.jsonl").write_text(json.dumps(LOGS[layout]))
    data = load_sources([str(file)])
    first, second = data.tool_prompts
    calling = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00100", "type": "function", "function": OSLO}],
    }
    assert (first.id, first.messages, first.tools) == ("1.1", (USER,), (TOOL,))
    assert list(second.messages) == [
        USER,
        calling,
        {"role": "tool", "content": "-3", "tool_call_id": "call00100"},
        *LATER,
    ]
    assert [prompt.messages for prompt in data.prompts] == [(USER, *LATER)]


def test_a_log_whose_tools_are_broken_is_still_a_prompt_and_a_note_says_why(tmp_path):
    (file := tmp_path / "log.jsonl").write_text(json.dumps({"messages": [USER], "tools": [{"description": "?"}]}))
    data = load_sources([str(file)])
    assert (len(data.prompts), data.tool_prompts) == (1, [])
    assert "its tool calls are not tested, since one of the tools has no name" in data.notes[0]


def test_the_general_prompts_are_distinct_and_give_no_answer_away(real_templates):
    prompts = general_prompts()
    assert len({prompt.content for prompt in prompts}) == 200
    prompter = Prompter(tiny.tokenizer(real_templates["Qwen-Qwen3-0.6B"]))
    for prompt in prompts:
        assert all(
            tool["function"]["name"] in prompter.rendered(prompt.messages, prompt.tools) for tool in prompt.tools
        )
        assert not any(f" {answer} " in f" {prompt.requests[0]} " for answer in prompt.answers), prompt.id
