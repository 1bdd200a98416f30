"""Which names the user docs show. Only those are promised to keep working."""

import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md")), *sorted(ROOT.glob("docs/reference/*.md"))]
# The table of JSON results refers to these pages for some of a command's keys.
LINKED_PAGES = {"probe": "docs/reference/probe.md"}
SHARED_ROWS = {"shrink": "prune"}


def code_in(text):
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


@cache
def words():
    """Return every word that the docs set as code, with the hyphens of flags and presets."""
    return set(re.findall(r"[\w-]+", "\n".join(code_in(page.read_text()) for page in PAGES)))


def shows_spec_key(key):
    return bool({key, f"--{key.replace('_', '-')}", f"--no-{key.replace('_', '-')}"} & words())


def shows_python_name(name):
    return name in re.findall(r"\w+", code_in((ROOT / "docs/reference/python.md").read_text()))


@cache
def json_words(command):
    """Return the keys in that command's rows of the table of JSON results."""
    table = (ROOT / "docs/reference/commands.md").read_text().partition("## JSON results")[2].partition("\n## ")[0]
    text, applies = "", False
    for heading, keys in re.findall(r"^\| (.+?) \| (.+) \|$", table, re.MULTILINE):
        if not heading.startswith("…"):  # which continues the row above
            names = re.findall(r"`(\w+)`", heading)
            applies = heading.startswith("every job") or command in names or SHARED_ROWS.get(command) in names
        if applies:
            text += keys
    if command in LINKED_PAGES:
        text += (ROOT / LINKED_PAGES[command]).read_text()
    return set(re.findall(r"\w+", code_in(text)))


def json_keys(command, paths):
    """Cut each dotted path before its first key that the docs do not show, and keep those that lie in no longer one."""
    shown = set()
    for path in paths:
        if path.startswith("items.jsonl"):  # a file of the run, which `record compare` reads beside the result
            continue
        parts = []
        for part in path.split("."):
            if part != "*" and part not in json_words(command):
                break
            parts.append(part)
        shown.add(".".join(parts).removesuffix(".*"))
    return sorted(path for path in shown if path and not any(other.startswith(f"{path}.") for other in shown))
