"""The ways to set the bench up: the first screen's three things to do, and presets."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w
from rich.text import Text
from textual.app import App, ComposeResult
from textual.containers import Vertical
from textual.message import Message
from textual.widgets import Label, OptionList

from prunelab.errors import InputError
from prunelab.files import staged
from prunelab.specs import load
from prunelab_tui.dialogs import Ask, Confirm, notify, pick
from prunelab_tui.form import Form
from prunelab_tui.lists import List
from prunelab_tui.widgets.fields import field_dialog


@dataclass
class StartChoice(Message):
    """One thing to do. The first screen posts it when it is chosen."""

    title: str
    about: str
    kind: str | None = None  # None for a study, which is chosen next
    questions: tuple[tuple[str, str], ...] = ()  # each a key, and how it is asked for

    async def set_up(self, app: App[Any], form: Form) -> bool:
        """Ask the questions, and return whether the form was changed. Esc ends them, and keeps the answers so far."""
        if self.kind is None:
            if name := await pick(app, "study", "Each takes about a minute, and p has larger ones.", STUDIES):
                form.load_runs(load.read_values(name))
            return bool(name)
        form.switch(self.kind)
        for key, question in self.questions:
            if (answer := await app.push_screen_wait(field_dialog(form, key, question))) is None:
                break
            form.set(key, answer)
        return True


CHOICES = (
    StartChoice(
        "Shrink my model",
        "Give a model, your data and a budget. Get a smaller, faster file, and what it lost.",
        "shrink",
        (
            ("model", "Which model? A folder or a hub id. digits-vit is a tiny one to try this with."),
            ("data", "Which data should it stay good at? Images, texts, recordings, questions or prompts."),
        ),
    ),
    StartChoice(
        "Check a compressed model",
        "See what a pruned or quantised language model gets wrong that the original got right.",
        "probe",
        (
            ("model", "Which is the original model? A folder, a hub id, a GGUF file or a URL."),
            ("pruned", "Which is the compressed one? A folder, a GGUF file or a URL. With none, it is pruned here."),
            ("data", "Which questions or prompts? general has 200 prompts, and builtin 60 easy questions."),
        ),
    ),
    StartChoice(
        "Run a paper's study", "Repeat one of two published findings on pruning, in small or on your own model."
    ),
)
STUDIES = {
    "plateau-demo": "Does any way of choosing channels beat magnitude? No network needed",
    "illusion-demo": "Does a pruned language model pass multiple choice where generation fails?",
}


class StartTab(Vertical):
    help = "Enter chooses. h comes back to this screen, and b goes straight to the settings."

    def compose(self) -> ComposeResult:
        yield Label("What would you like to do?")
        rows = [Text.assemble((choice.title, "bold"), "\n", (choice.about, "not bold"), "\n") for choice in CHOICES]
        yield List(*rows)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.post_message(replace(CHOICES[event.option_index]))  # A message can be posted only once.


async def load_preset(app: App[Any], form: Form) -> bool:
    """Ask for a preset or a spec file, and return whether one was loaded."""
    files = {str(path): "file" for path in sorted(Path().glob("*.toml")) if path.name != "pyproject.toml"}
    known = load.single_runs() | files

    def offers(typed: str) -> dict[str, str]:
        return known | ({typed: "file"} if typed.endswith(".toml") else {})

    dialog = Ask("preset", "A preset, or the path of a TOML spec.", "", offers, only_offers=True)
    if name := await app.push_screen_wait(dialog):
        form.load_runs(load.read_values(name))
    return bool(name)


async def save_preset(app: App[Any], form: Form) -> None:
    def check(name: str) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,80}", name):
            raise InputError("Use letters, digits, dots and dashes.")

    text = f"# Your own {form.kind}.\n{tomli_w.dumps(form.fields())}"
    name = await app.push_screen_wait(Ask("save as a preset", f"It goes to {load.user_presets_dir()}.", check=check))
    if name and (name not in load.presets() or await app.push_screen_wait(Confirm(f"Replace the preset {name}?"))):
        with staged(load.user_presets_dir() / f"{name}.toml") as temporary:
            temporary.write_text(text, encoding="utf-8")
        notify(app, f"Saved. `prunelab run {name}` runs it.")
