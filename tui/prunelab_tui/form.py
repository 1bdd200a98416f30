"""What the bench is set to: the values of one spec, as the user typed them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from prunelab.errors import InputError, SpecError
from prunelab.files import Json, working_folder, write_json
from prunelab.specs.budgets import BUDGETS
from prunelab.specs.choices import DIGITS_DATA, DIGITS_MODEL, METHODS
from prunelab.specs.jobs import KINDS, TABLE_KEYS, Spec
from prunelab.specs.load import (
    REPEATED_KEYS,
    as_text,
    load_spec,
    read_values,
    runs_by_sparsity,
    spec_fields,
    to_command,
    with_absolute_paths,
    without,
    without_unused_keys,
)
from prunelab.specs.probing import Prompts
from prunelab.specs.settings import ReadingSettings, RecipeSettings, Training
from prunelab.specs.studies import SELECTION_PROBLEMS
from prunelab.specs.tasks import TASK_RULES, TaskRules
from prunelab.specs.values import Named, as_list
from prunelab_tui.library import size_of

STARTING_POINTS: dict[str, str | Json] = {
    "shrink": "shrink-digits",
    "study": "plateau-demo",
    "probe": "illusion-demo",
    "prune": {"kind": "prune", "model": DIGITS_MODEL, "data": DIGITS_DATA, "method": "reconstruct", "sparsity": 0.7},
    "finetune": {
        "kind": "finetune",
        "model": "facebook/dinov2-small",
        "data": DIGITS_DATA,
        "image_size": 56,
        "epochs": 1,
        "out": "fitted",
    },
}
DATA_PRUNE_KEYS = (
    "method",
    "structure",
    "repair",
    "widths",
    "round_to",
    "max_drop",
    "distil_epochs",
    "quantise",
    "out",
)
LANGUAGE_KEYS = ("method", "pattern", "calibration", "calibration_samples", "window")
PANEL_KEYS = {
    "finetune": ("out", "image_size", "train_size", "epochs", "learning_rate"),
    "prune": (*LANGUAGE_KEYS, "structure", "allocation", "perplexity", "distil_epochs", "quantise", "out"),
    "probe": ("pruned", *LANGUAGE_KEYS, "language", "limit", "recovery", "thinking", "context"),
    "study": (),
    "shrink": ("export_format", "out", "use", "stock"),
}
PRUNING_KEYS = {"method", *RecipeSettings.model_fields} - set(ReadingSettings.model_fields)
HIDDEN_KEYS = ("format", "fingerprints")  # prunelab sets these itself.
SEPARATOR = ";"  # It stands between sources, whose own names may hold commas.


class SavedBench(BaseModel):
    folder: str  # The typed paths start from this.
    kind: str
    jobs: dict[str, dict[str, Any]]  # the form of each kind of job
    subject: dict[str, Any] = {}
    tab: str = "bench"
    theme: str = "textual-dark"
    runs: list[str] = []  # the ids of those in view, the latest last
    offered: str | None = None  # the attempt whose resuming was offered last


def state_file(root: Path) -> Path:
    return root / f"bench-{os.getuid()}.json"


def save_state(root: Path, saved: SavedBench) -> None:
    write_json(state_file(root), saved.model_dump(mode="json"))


class Form:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.values: Json = {}
        self.cursor, self.pins, self.auto = 0.5, set[float](), False
        self._values_by_kind: dict[str, Json] = {}  # each kind of job as it was left
        self._subject: Json = {}  # the model and data that the user chose last, with the kind of job that was for
        self.switch("study")

    @property
    def kind(self) -> str:
        return self.values["kind"]

    @property
    def rules(self) -> TaskRules | None:
        """The rules of the model's kind, if its files are on this machine to tell that."""
        if self.kind == "probe":
            return TASK_RULES["language"]
        return TASK_RULES[self.model_size.task] if self.model_size else None

    def load(self, values: Json) -> None:
        self.values = {key: value for key, value in values.items() if key not in HIDDEN_KEYS and value is not None}
        given = self.values.pop("sparsity", [])
        self.auto = given == "auto"
        self._steps_take_slider = bool(given)
        self.model_size = size_of(self.text("model"))
        if not self.auto and (sparsities := as_list(given)):
            self.cursor = sparsities[-1]
            self.pins = set(sparsities[:-1])

    def load_spec(self, spec: Spec, **changed: Any) -> None:
        self._remember_job()
        self.load(spec.model_dump(exclude_defaults=True) | spec.model_dump(include={"kind", "sparsity"}) | changed)
        self._remember_subject()

    def load_runs(self, values: Json) -> None:
        """Load a spec's values, which may be a sweep of prunes."""
        specs: list[Any] = [load_spec(run_values) for run_values in runs_by_sparsity(values)]
        if len(specs) == 1:
            return self.load_spec(specs[0])
        self.load_spec(specs[0], sparsity=[spec.sparsity for spec in specs], out=values.get("out"))

    def switch(self, kind: str) -> None:
        """Go to a kind of job as it was left, but with the user's model and data if they suit it."""
        self._remember_job()
        start = self._values_by_kind.get(kind) or STARTING_POINTS[kind]
        self.load(read_values(start) if isinstance(start, str) else start)
        for key, value in _suited(self._subject, kind).items():
            self._put(key, value)

    def _remember_job(self) -> None:
        if self.values:
            slider = {"sparsity": "auto" if self.auto else [*sorted(self.pins), self.cursor]}
            has_slider = not self.fixed_sparsity or self._steps_take_slider
            self._values_by_kind[self.kind] = self.values | (slider if has_slider else {})

    def _remember_subject(self) -> None:
        self._subject = {key: self.values[key] for key in ("kind", "model", "data") if key in self.values}

    def saved_state(self) -> Json:
        self._remember_job()
        jobs = {kind: _without_secrets(values) for kind, values in self._values_by_kind.items()}
        return {"folder": _here(), "kind": self.kind, "jobs": jobs, "subject": _without_secrets(self._subject)}

    def restore(self, saved: SavedBench) -> None:
        def moved(values: Json) -> Json:
            # What was typed in another folder must still name the same files.
            return values if saved.folder == _here() else with_absolute_paths(values, Path(saved.folder))

        jobs = {kind: moved(values) for kind, values in saved.jobs.items() if values["kind"] == kind and kind in KINDS}
        self._values_by_kind = jobs
        self._subject = moved(saved.subject)
        self.load(jobs[saved.kind])

    @property
    def fixed_sparsity(self) -> str | None:
        """Why the slider does not set the sparsity, or None if it does."""
        if self.kind == "finetune":
            return "fine-tuning prunes nothing"
        if self.kind == "shrink":
            return "set by the budget"
        if self.values.get("steps") and not self._steps_take_slider:
            return "set by steps"
        chosen = {key for key, value in self.values.items() if value}
        if chosen & {"quantise", "size"} and not chosen & {"method", "structure"} and not self._steps_take_slider:
            return "it is only quantised"
        pattern = str(self.values.get("pattern", ""))
        if ":" in pattern:
            return f"set by pattern {pattern}"
        return next((f"set by {key}" for key in ("pruned", "max_drop", "block_sparsity") if self.values.get(key)), None)

    @property
    def sparsities(self) -> list[float]:
        return sorted({self.cursor, *self.pins})

    def specs(self, *, only_cursor: bool = False) -> list[Spec]:
        values = dict(self.values)
        if not self.fixed_sparsity:
            sparsities = [self.cursor] if only_cursor else self.sparsities
            values["sparsity"] = "auto" if self.auto and self.kind == "study" else sparsities
        if values.get("pruned"):  # That model is probed as it is.
            values = without(values, PRUNING_KEYS)
        # A setting that has no effect stays in the form, where the options list it as such, but is not sent.
        return [load_spec(without_unused_keys(run, self.rules)) for run in runs_by_sparsity(values)]

    def spec(self) -> Spec:
        """Return the spec. Of a sweep of prunes, that is the one at the slider's cursor."""
        return self.specs(only_cursor=self.kind == "prune")[0]

    def _sweep(self) -> Json:
        return {"sparsity": self.sparsities} if len(self.specs()) > 1 else {}

    def fields(self) -> Json:
        return spec_fields(self.spec(), complete=False) | self._sweep()

    def command(self) -> str:
        return to_command(self.spec(), **self._sweep())

    def problems(self) -> dict[str, str]:
        try:
            self.spec()
        except SpecError as error:
            return error.problems
        except InputError as error:
            return {"": str(error)}
        return {}

    def field(self, key: str) -> Any:
        *tables, name = key.split(".")
        by_depth = (KINDS[self.kind], Training, Prompts)  # as in `seed`, `finetune.epochs` and `prompts.en.reply`
        return by_depth[min(len(tables), 2)].model_fields[name]

    def get(self, key: str) -> Any:
        *tables, name = key.split(".")
        table, field = self.values, self.field(key)
        for inner in tables:
            table = table.get(inner, {})
        if key == "baselines" and (problem := SELECTION_PROBLEMS.get(table.get("structure", ""))):
            return table.get(key, list(problem.scorers))
        # A default shown under `finetune` would suggest that fine-tuning is on.
        return table.get(name, None if field.is_required() or tables == ["finetune"] else field.default)

    def text(self, key: str) -> str:
        value = self.get(key)
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"{SEPARATOR} ".join(value) if key in REPEATED_KEYS and isinstance(value, list) else as_text(value)

    def set(self, key: str, value: Any) -> None:
        """Set a field. An empty text restores its default."""
        if key == "kind":
            return self.switch(value)
        self._put(key, value)
        if key in ("model", "data"):
            self._remember_subject()

    def _put(self, key: str, value: Any) -> None:
        before = self.model_size
        if isinstance(value, str) and key in REPEATED_KEYS and "list" in str(self.field(key).annotation):
            value = [source.strip() for source in value.split(SEPARATOR) if source.strip()] or ""
        if self.kind == "shrink" and key in BUDGETS and value != "":
            self.values = without(self.values, BUDGETS)
        self.values = _with(self.values, key.split("."), value)
        if key == "model":
            self.model_size = size_of(self.text("model"))
        if self.kind == "prune" and before and (now := self.model_size) and before.takes_data != now.takes_data:
            # The settings of a prune of the other sort of model do not apply.
            self.values = without(self.values, PANEL_KEYS["prune"] if now.takes_data else ("data", *DATA_PRUNE_KEYS))
            if not self.values.get("steps"):
                self.values["method"] = "reconstruct" if now.takes_data else "wanda"
        elif key == "structure" and self.kind == "study":  # Each structure has scorers of its own.
            self.values = without(self.values, ("signal", "baselines"))
        elif key == "structure" and value in METHODS and self.values.get("method") not in METHODS[value]:
            self.values["method"] = next(iter(METHODS[value]))

    def choices(self, key: str) -> list[Any]:
        """Return the values that the arrow keys step through."""
        field = self.field(key)
        if key == "kind":
            return list(STARTING_POINTS)
        if field.annotation is bool:
            return [True, False]
        if key == "pattern":
            return ["unstructured", "2:4", "4:8"]
        if key == "method" and self.kind == "prune" and self.values.get("structure") in METHODS:
            return list(METHODS[self.values["structure"]])
        known = [] if key == "columns" else list(_names_in([*field.metadata, field.annotation]))
        return ["", *known] if known and field.default is None else known

    def all_keys(self) -> list[str]:
        fields = KINDS[self.kind].model_fields
        flat = [key for key in fields if key not in ("model", "data", "sparsity", *TABLE_KEYS)]
        training = [f"finetune.{key}" for key in Training.model_fields] if "finetune" in fields else []
        languages = ["default", *self.values.get("prompts", {})] if "prompts" in fields else []
        prompts = [f"prompts.{code}.{key}" for code in dict.fromkeys(languages) for key in Prompts.model_fields]
        return flat + training + prompts

    def panel_keys(self) -> tuple[str, ...]:
        if self.values.get("pruned"):
            return tuple(key for key in PANEL_KEYS[self.kind] if key not in PRUNING_KEYS)
        takes_data = self.model_size.takes_data if self.model_size else "data" in self.values
        return DATA_PRUNE_KEYS if self.kind == "prune" and takes_data else PANEL_KEYS[self.kind]


def _here() -> str:
    try:
        return str(working_folder())
    except InputError:
        return ""


def _without_secrets(values: Json) -> Json:
    # A spec refuses a URL with a password or a query, but it stays in its field until it is mended.
    return {key: value for key, value in values.items() if not re.search(r"(?i)https?://\S*[@?]", str(value))}


def _suited(subject: Json, kind: str) -> Json:
    """Return what of the user's model and data suits this kind of job."""
    if "model" not in subject or kind == (source := subject["kind"]):  # In its own kind of job it was left as it is.
        return {}
    size = size_of(str(subject["model"]))
    data = subject.get("data")
    is_language = not size.takes_data if size else source == "probe" or (source == "prune" and not data)
    if (is_language and kind in ("study", "finetune")) or (size and not is_language and kind == "probe"):
        return {}
    if is_language and kind == "prune":
        return {"model": subject["model"], "data": ""}
    if not data or (is_language and (source == "study" or data == DIGITS_DATA)):
        return {"model": subject["model"]} | ({"data": ""} if kind == "shrink" else {})
    return {"model": subject["model"], "data": data if kind == "probe" or isinstance(data, str) else data[0]}


def _with(table: Json, path: list[str], value: Any) -> Json:
    """Return a copy of nested tables with a value at this path. An empty text or table is left out."""
    if path[1:]:
        value = _with(table.get(path[0], {}), path[1:], value) or ""
    return {key: inner for key, inner in (table | {path[0]: value}).items() if inner != ""}


def _names_in(annotations: Iterable[Any]) -> tuple[str, ...]:
    """Return the names that a field accepts, from the `Named` validator somewhere in its annotations."""
    for annotation in annotations:
        reader = getattr(annotation, "func", None)
        if isinstance(reader, Named):
            return tuple(reader.known())
        if names := _names_in(get_args(annotation)):
            return names
    return ()
