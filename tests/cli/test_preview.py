import json
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from prunelab import InputError
from prunelab.cli.app import app
from tests.data.reading import lines, load

LLAMA = Path(__file__).parents[1] / "stored" / "format-1" / "llama"
PROBE = ["probe", "--model", str(LLAMA), "--pruned", str(LLAMA), "--dry-run"]
QUIZ = "context,question,A,B,answer,topic\n" + "".join(f"Dogs bark.,Who {n}?,cat,dog,B,t\n" for n in range(5))


def dry_run(*sources, flags=()):
    result = CliRunner().invoke(
        app, [*PROBE, *(word for each in sources for word in ("--data", each)), *flags], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_first_items_of_each_source_are_shown_as_comments():
    Path("quiz.csv").write_text(QUIZ)
    Path("chat.jsonl").write_text(lines({"prompt": "red\x1b[31m\nseed = 9\x9b", "odd\nname\x07": 1}))
    text = dry_run("quiz.csv", "chat.jsonl")
    assert (tomllib.loads(text)["seed"], set(text) & set("\x1b\x9b\x07")) == (0, set())
    assert "# quiz.csv: 5 questions, suite answers, language not stated\n" in text
    assert '"Dogs bark."\n#     question:  "Who 2?"\n#     gold:      "dog"\n#     options:   "cat", "dog"\n' in text
    assert "Who 3?" not in text
    assert "# Note: quiz.csv: columns that are not used: topic.\n" in text
    Path("spec.toml").write_text(text)
    assert CliRunner().invoke(app, ["run", "spec.toml", "--dry-run"]).stdout.endswith(text[text.index("# Work") :])


def test_json_has_items_and_notes():
    Path("quiz.csv").write_text(QUIZ)
    Path("p.txt").write_text("Say hi")
    shown = json.loads(dry_run("quiz.csv", "builtin", "p.txt", flags=["--json"]))
    assert [each["source"] for each in shown["items"]] == ["quiz.csv"] * 3 + ["builtin"] * 3 + ["p.txt"]
    assert [each["count"] for each in shown["counts"]] == [5, 60, 1]
    assert (shown["items"][3]["answers"], len(shown["items"][3]["options"])) == (["1874"], 4)
    assert shown["items"][6]["messages"] == [{"role": "user", "content": "Say hi"}]
    assert shown["notes"] == ["quiz.csv: columns that are not used: topic.", "p.txt: each line is taken as a prompt."]


def test_what_the_run_could_not_read_is_refused():
    Path("bad.csv").write_text("frage,antwort\nq,a")
    with pytest.raises(InputError, match="found no header"):
        dry_run("bad.csv", "builtin")


def test_a_hub_source_is_shown_only_if_it_is_cached(hub):
    hub.put("org/quiz", {"test": [{"question": ["Is it?"], "answer": [True]}]})
    assert "org/quiz: not shown, since it is not cached" in dry_run("org/quiz")
    assert hub.downloads == []
    load("org/quiz")
    hub.put("org/quiz", {"test": [{"question": ["Newer?"], "answer": [True]}]})
    hub.downloads.clear()
    assert ('"Is it?"' in dry_run("org/quiz"), hub.downloads) == (True, [])
