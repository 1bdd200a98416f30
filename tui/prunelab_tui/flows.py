"""The questions that a key asks, one dialog after the other. Each flow returns what the app is then to do."""

import asyncio
import re
from pathlib import Path
from typing import Any

import tomli_w
from textual.app import App

from prunelab.errors import InputError
from prunelab.files import staged, user_path
from prunelab.report.formats import write_report
from prunelab.specs import load
from prunelab.specs.jobs import Spec
from prunelab_tui.dialogs import Ask, Confirm
from prunelab_tui.exports import REPORTS, ModelExport
from prunelab_tui.form import Form
from prunelab_tui.guard import tell
from prunelab_tui.screens.start import STUDIES, Choice
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.fields import field_dialog


async def pick(app: App[Any], title: str, about: str, offers: dict[str, str]) -> str | None:
    return await app.push_screen_wait(Ask(title, about, "", lambda _: offers, only_offers=True))


async def set_up(app: App[Any], form: Form, choice: Choice) -> bool:
    """Whether the form was changed. Esc ends the questions, and keeps the answers so far."""
    if choice.kind is None:
        if name := await pick(app, "study", "Each takes about a minute, and p has larger ones.", STUDIES):
            form.load_runs(load.read_values(name))
        return bool(name)
    form.switch(choice.kind)
    for key, question in choice.questions:
        if (answer := await app.push_screen_wait(field_dialog(form, key, question))) is None:
            break
        form.set(key, answer)
    return True


async def load_preset(app: App[Any], form: Form) -> bool:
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
        with staged(load.user_presets_dir() / f"{name}.toml") as draft:
            draft.write_text(text, encoding="utf-8")
        tell(app, f"Saved. `prunelab run {name}` runs it.")


async def export(app: App[Any], models: list[ModelExport], whose: str, finished: Watched | None) -> Spec | None:
    """A report is written here. For a model, this returns the run that exports it."""
    by_name = {f"model: {each.label}": each for each in models}
    reports = REPORTS if finished else {}
    if not by_name and not reports:
        raise InputError("This job makes no model to export, and no finished run is in view.")
    about = "What should be saved?" + (f" The reports are of run {finished.run.id}." if finished else "")
    chosen = next(iter(by_name)) if len(by_name) == 1 and not reports else None
    chosen = chosen or await pick(app, "export", about, dict.fromkeys(by_name, whose) | reports)
    if chosen in by_name:
        about = f"The {chosen}, {whose}. Give a new file or folder; it is built and tested first."
        out = await app.push_screen_wait(
            Ask("export to", about, by_name[chosen].usual_out, check=by_name[chosen].spec_for)
        )
        return by_name[chosen].spec_for(out) if out else None
    if chosen and finished:
        await report(app, finished, chosen)
    return None


async def report(app: App[Any], watched: Watched, form: str) -> None:
    about = f"The {form} report of run {watched.run.id}. Give a new file."
    if out := await app.push_screen_wait(Ask("export to", about, f"prunelab-{watched.run.id}.{form}")):
        files = await asyncio.to_thread(write_report, watched.run, user_path(out), form)
        tell(app, f"Wrote {', '.join(str(each.absolute()) for each in files)}")
