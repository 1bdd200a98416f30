"""The questions that a key asks, one dialog after the other. Each flow returns what the app is then to do."""

import asyncio
import re
from pathlib import Path
from typing import Any

import tomli_w
from textual.app import App

from prunelab.errors import InputError
from prunelab.files import staged, user_path
from prunelab.report.formats import FORMATS, write_report
from prunelab.specs import load
from prunelab.specs.jobs import Spec
from prunelab_tui.dialogs import Ask, Confirm, pick, tell
from prunelab_tui.exports import ModelExport
from prunelab_tui.form import Form
from prunelab_tui.watched import Watched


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
        with staged(load.user_presets_dir() / f"{name}.toml") as temporary:
            temporary.write_text(text, encoding="utf-8")
        tell(app, f"Saved. `prunelab run {name}` runs it.")


async def export(app: App[Any], models: list[ModelExport], whose: str, finished: Watched | None) -> Spec | None:
    """Ask what to export. Write it if it is a report of `finished`, and for a model return the spec that exports it."""
    by_name = {f"model: {model.label}": model for model in models}
    offers = dict.fromkeys(by_name, whose) | (FORMATS if finished else {})
    if not offers:
        raise InputError("This job makes no model to export, and no finished run is in view.")
    about = "What should be saved?" + (f" The reports are of run {finished.run.id}." if finished else "")
    chosen = next(iter(offers)) if len(offers) == 1 else await pick(app, "export", about, offers)
    if model := by_name.get(chosen or ""):
        about = f"The {chosen}, {whose}. Give a new file or folder; it is built and tested first."
        out = await app.push_screen_wait(Ask("export to", about, model.usual_out, check=model.spec_for))
        return model.spec_for(out) if out else None
    if chosen and finished:
        await report(app, finished, chosen)
    return None


async def report(app: App[Any], watched: Watched, form: str) -> None:
    about = f"The {form} report of run {watched.run.id}. Give a new file."
    if out := await app.push_screen_wait(Ask("export to", about, f"prunelab-{watched.run.id}.{form}")):
        files = await asyncio.to_thread(write_report, watched.run, user_path(out), form)
        tell(app, f"Wrote {', '.join(str(path.absolute()) for path in files)}")
