"""The manual against the product."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

import prunelab
from prunelab.cli.app import app
from prunelab.specs.load import presets, read_runs, validate
from prunelab.specs.steps import STEPS
from prunelab_tui.app import Bench

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
QUICK = [
    pytest.param(language, code, id=f"{page}-{number}")
    for page, text in sorted(PAGES.items())
    for number, (language, code) in enumerate(re.findall(r"<!-- quick -->\n```(\w+)\n(.*?)```", text, re.DOTALL))
]


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code"), QUICK)
def test_the_quick_examples_run(language, code):
    line = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(line, capture_output=True, text=True, env=environment, timeout=300, check=False)
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr


def test_every_command_in_the_docs_has_the_flags_that_it_is_shown_with():
    commands = typer.main.get_command(app).commands
    shown = re.findall(r"(?m)^prunelab ([a-z].*)", "\n".join(PAGES.values()).replace("\\\n", " "))
    examples = [shlex.split(line, comments=True) for line in shown if line.split()[0] in commands]
    assert len(examples) > 20
    for name, *words in examples:
        known = {flag for each in commands[name].params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, name


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("presets/*.toml")))
def test_every_preset_is_valid(name):
    assert presets()[name].read_text().startswith("# ")
    assert all(validate(values).model for values in read_runs(name))


def test_the_spec_with_steps_is_valid():
    (text,) = re.findall(r"<!-- spec -->\n```toml\n(.*?)```", PAGES["docs/reference/pruning.md"], re.DOTALL)
    assert len(validate(tomllib.loads(text)).listed_recipes()[0].steps) == text.count("[[steps]]")
    assert [
        name for name in STEPS if not re.search(rf"(?m)^\| [^|]*`{name}`", PAGES["docs/reference/pruning.md"])
    ] == []


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT / page).parent / target if target else ROOT / page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)


def test_the_public_names_and_the_keys_are_documented():
    assert [
        name for name in prunelab.__all__ if not re.search(rf"[` ]{name}[`(]", PAGES["docs/reference/python.md"])
    ] == []
    keys = [each.key.replace("question_mark", "?") for each in Bench.BINDINGS]
    assert [key for key in keys if f"`{key}`" not in PAGES["docs/reference/keys.md"]] == []
