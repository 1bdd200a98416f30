"""Tool calls, thinking and long context: each catches a fault of its kind, and passes a model against itself."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from rich.console import Console

import prunelab
from prunelab.data.questions.planted import DEPTHS, planted_questions
from prunelab.errors import InputError
from prunelab.evaluate.prompts import Prompter
from prunelab.report.compare import compare_runs
from prunelab.report.formats import write_report
from prunelab.report.jobs.items import read_rows
from prunelab_tui.screens.items import items_of
from tests import tiny
from tests.gguf_files import needs_llama_cpp, tiny_gguf
from tests.servers.stand_ins import MISSING, listening

pytestmark = pytest.mark.slow
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("add", "cut")]
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]


def call(name, value):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'n': value}})}</tool_call>"


@cache
def taught(is_faulty):
    """A tiny model that has learnt its replies by heart. Its marks are special tokens, as in many families."""
    model = tiny.language_model(hidden_size=64, intermediate_size=128, vocab_size=608, tie_word_embeddings=False)
    model.tokenizer = tokenizer = tiny.tokenizer(TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"], special_tokens=True)
    calls = [call("add", 1)] * len(WORDS)
    thoughts = ["It is not 8.</think>7"] * len(WORDS)
    if is_faulty:
        calls[:9] = [
            call("cut", 1),
            call("add", "x"),
            call("add", 2),
            "No.",
            call("add", 1).removeprefix("<tool_call>"),
        ] + [call("add", 2)] * 4
        thoughts[:9] = ["It is 7. " * 12] * 8 + ["It is 7.</think>8"]
    texts = []
    for word, calling, thought in zip(WORDS, calls, thoughts, strict=True):
        texts.append(Prompter(tokenizer).rendered([{"role": "user", "content": word}], TOOLS) + calling)
        texts.append(Prompter(tokenizer, thinking=True).rendered([{"role": "user", "content": word}]) + thought)
    rows = Prompter(tokenizer).encode([text + tokenizer.eos_token for text in texts])
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)
    for parameter in model.module.requires_grad_(True).parameters():
        parameter.data *= 0.2 if parameter.dim() > 1 else 1
    optimizer = torch.optim.Adam(model.module.parameters(), 6e-3)
    with torch.enable_grad():
        for _ in range(150):
            optimizer.zero_grad()
            model.module(labels.clamp(min=0), labels=labels).loss.backward()
            optimizer.step()
    model.module.requires_grad_(False)
    return model


@pytest.fixture
def spec():
    taught(False).save(Path("good"))
    taught(True).save(Path("bad"))
    Path("log.jsonl").write_text(
        "\n".join(json.dumps({"messages": [{"role": "user", "content": word}], "tools": TOOLS}) for word in WORDS)
    )
    Path("words.txt").write_text("\n".join(WORDS))
    return {"kind": "probe", "model": "good", "device": "cpu", "max_new_tokens": 48}


def shown_in_the_bench(run):
    with (console := Console(width=200)).capture() as shown:
        console.print(*(item.full() for item in items_of(run)[0]))
    return shown.get()


def test_each_way_to_break_a_tool_call_is_told_apart(spec):
    result = prunelab.run(spec, data="log.jsonl", suite="tools", pruned=["good", "bad"], min_same_call="70%")
    same, broken = ({key: rate["count"] for key, rate in each["tool_calls"].items()} for each in result["results"])
    assert same == {"same_tool": 12, "dense_valid": 12, "valid": 12, "same_call": 12, "needless": 0}
    assert broken == {"same_tool": 9, "dense_valid": 12, "valid": 8, "same_call": 3, "needless": 0}
    run = prunelab.open_run()
    outcomes = {row.prompt: row.outcome for row in read_rows(run) if row.label == "bad"}
    # Without its opening tag, a server would pass the fifth on as text.
    assert [outcomes[word] for word in WORDS[:5]] == [
        "another tool",
        "invalid arguments",
        "other arguments",
        "no call",
        "no call",
    ]
    (failure,) = result["gate"]["failures"]
    assert result["gate"]["verdict"] == "missed" and "bad: the share of same tool calls is 0.25" in failure
    assert "Tool calls that differ (9 of 9)" in write_report(run, form="html")[0].read_text()
    assert "invalid arguments" in shown_in_the_bench(run)
    assert any("same tool call" in row.what for row in compare_runs(run, run).differences)


def test_a_model_that_calls_no_tool_cannot_pass_by_agreeing_with_itself(spec):
    tiny.language_model().module.save_pretrained("mute")
    tiny.tokenizer(TEMPLATE).save_pretrained("mute")
    result = prunelab.run(spec, model="mute", pruned="mute", data="log.jsonl", min_same_call="10%", max_new_tokens=2)
    assert result["gate"]["verdict"] == "undecided" and "calls no tool" in result["gate"]["failures"][0]


def test_a_template_without_tools_is_refused_for_the_gate_on_them(spec, llama):
    with pytest.raises(InputError, match="chat template takes no tools"):
        prunelab.run(spec, model=llama, pruned=llama, data="log.jsonl", min_same_call="90%")


def test_thinking_that_loops_is_caught(spec):
    result = prunelab.run(spec, data="words.txt", pruned=["good", "bad"], thinking=True, max_unended="30%")
    same, broken = (each["thinking"] for each in result["results"])
    (length,) = Prompter(taught(False).tokenizer).lengths(["It is not 8."])
    assert (same["dense_tokens"], same["pruned_tokens"], same["unended"]["pruned"]["count"]) == (length, length, 0)
    assert (broken["looping"]["pruned"]["count"], broken["unended"]["pruned"]["count"]) == (8, 8)
    assert broken["length_ratio"][1] > 1
    (failure,) = result["gate"]["failures"]
    assert "bad: the rise in replies that never end is 0.667" in failure
    assert (
        "8 of its 12 replies never end (8 in a loop)"
        in write_report(run := prunelab.open_run(), form="md")[0].read_text()
    )
    assert f"tokens of reasoning {length} → " in shown_in_the_bench(run)


def test_only_the_answer_after_the_thinking_is_graded(spec):
    Path("sums.jsonl").write_text("\n".join(json.dumps({"question": word, "answer": "So.\n#### 7"}) for word in WORDS))
    wording = {"default": {"reasoning": "", "question": "{question}"}}
    results = prunelab.run(spec, data="sums.jsonl", pruned=["good", "bad"], thinking=True, prompts=wording)["results"]
    assert [each["pruned"]["open"] for each in results] == [1, 0.25]
    assert results[1]["thinking"]["unended"]["pruned"]["count"] == 8


@needs_llama_cpp
def test_two_gguf_files_are_compared_as_their_folders_are(spec):
    good, bad = (tiny_gguf(taught(fault), Path(name)) for fault, name in ((False, "good.gguf"), (True, "bad.gguf")))
    spec |= {"data": ["log.jsonl", "builtin"], "limit": 6, "recovery": False, "max_new_tokens": 32}
    folders = prunelab.run(spec, pruned=["good", "bad"])["results"]
    files = prunelab.run(spec, model=good, pruned=[good, bad, "bad"])["results"]
    for folder, file in zip([folders[n] for n in (0, 1, 1, 2, 3, 3, 4, 5, 5)], files, strict=True):
        assert (file["mismatches"], file["suite"], file.get("tool_calls")) == (
            [],
            folder["suite"],
            folder.get("tool_calls"),
        )
        if folder["suite"] == "answers":
            assert (file["dense"]["choice"], file["pruned"]["choice"]) == (
                folder["dense"]["choice"],
                folder["pruned"]["choice"],
            )
        else:
            assert file["divergence"]["kl"] == pytest.approx(folder["divergence"]["kl"], rel=0.05, abs=1e-3)


def reader(window):
    """A chat server that finds a fact, if that lies in the last so many characters."""

    def answer(path, body, _):
        if path == "/v1/models":
            return 200, {"data": [{"id": f"window-{window}"}]}
        if path != "/v1/chat/completions" or not body["messages"]:
            return MISSING
        text = body["messages"][0]["content"][-window:]
        asked = re.search(r"What is the (.*)\?", text)
        found = asked and re.search(rf"(?i)the {asked[1]} is (\d+)", text)
        return 200, {"choices": [{"message": {"content": found[1] if found else "?"}, "finish_reason": "stop"}]}

    return answer


def test_a_model_that_forgets_the_start_of_a_long_prompt_is_caught_by_depth():
    with listening(reader(10**6)) as whole, listening(reader(3000)) as short:
        spec = {
            "kind": "probe",
            "model": whole.url,
            "pruned": [whole.url, short.url],
            "suite": "context",
            "context": 2048,
        }
        result = prunelab.run(spec, limit=100, max_open_drop="20%", device="cpu")
    same, forgetful = ([depth["pruned"]["open"] for depth in each["by_source"].values()] for each in result["results"])
    assert (same, forgetful) == ([1] * 5, [0, 0, 0, 1, 1])
    (failure,) = result["gate"]["failures"]
    assert result["gate"]["verdict"] == "missed" and "context, window-3000" in failure
    assert "by depth" in write_report(prunelab.open_run(), form="md")[0].read_text()


def test_planted_facts_lie_at_their_depths_in_passages_of_the_length_asked_for():
    prompter = Prompter(tiny.tokenizer())
    questions = planted_questions(3000, 10, 0, lambda text: prompter.lengths([text])[0]).questions
    for question, depth in zip(questions, DEPTHS * 2, strict=True):
        assert 2900 < prompter.lengths([question.passage])[0] <= 3000
        assert question.passage.count(question.answers[0]) == 1 and all(map(question.passage.count, question.options))
        assert question.passage.index(question.answers[0]) / len(question.passage) == pytest.approx(depth, abs=0.06)


def test_a_probe_needs_no_data_and_refuses_a_context_that_the_model_lacks(llama):
    spec = {"kind": "probe", "model": llama, "pruned": llama, "device": "cpu", "max_new_tokens": 2}
    long, prompts = prunelab.run(spec, context=1000)["results"]
    assert (long["suite"], long["items"], long["drops"]["open"]["mean"], long["too_long"]) == ("context", 50, 0, 0)
    assert (prompts["items"], len(prompts["by_source"]), prompts["right"]["drop"]["mean"]) == (160, 5, 0)
    with pytest.raises(InputError, match="reads only 1,024 tokens"):
        prunelab.run(spec, context=2000)
