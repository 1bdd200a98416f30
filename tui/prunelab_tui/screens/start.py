"""The first screen: three things to do, and the few questions that set each up."""

from dataclasses import dataclass

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.message import Message
from textual.widgets import Label, OptionList
from textual.widgets.option_list import Option

from prunelab_tui.lists import List


@dataclass(frozen=True)
class Choice:
    title: str
    about: str
    kind: str | None = None  # None for a study, which is chosen next
    questions: tuple[tuple[str, str], ...] = ()  # each a key, and how it is asked for


CHOICES = (
    Choice(
        "Shrink my model",
        "Give a model, your data and a budget. Get a smaller, faster file, and what it lost.",
        "shrink",
        (
            ("model", "Which model? A folder or a hub id. digits-vit is a tiny one to try this with."),
            ("data", "Which data should it stay good at? Images, texts, recordings, questions or prompts."),
        ),
    ),
    Choice(
        "Check a compressed model",
        "See what a pruned or quantised language model gets wrong that the original got right.",
        "probe",
        (
            ("model", "Which is the original model? A folder or a hub id."),
            ("pruned", "Which is the compressed one? A folder, a GGUF file or a URL. With none, it is pruned here."),
            ("data", "Which questions or prompts? builtin has 60 easy ones."),
        ),
    ),
    Choice("Run a paper's study", "Repeat one of two published findings on pruning, in small or on your own model."),
)
STUDIES = {
    "plateau-demo": "Does any way of choosing channels beat magnitude? No network needed",
    "illusion-demo": "Does a pruned language model pick answers that it cannot say?",
}


class StartTab(Vertical):
    help = "Enter chooses. h comes back to this screen, and b goes straight to the settings."

    class Chosen(Message):
        def __init__(self, choice: Choice) -> None:
            super().__init__()
            self.choice = choice

    def __init__(self) -> None:
        super().__init__(id="start")

    def compose(self) -> ComposeResult:
        yield Label("What would you like to do?")
        rows = [Text.assemble((each.title, "bold"), "\n", (each.about, "not bold"), "\n") for each in CHOICES]
        yield List().add_options(map(Option, rows))

    def on_mount(self) -> None:
        self.query_one(List).highlighted = 0

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.post_message(self.Chosen(CHOICES[event.option_index]))
