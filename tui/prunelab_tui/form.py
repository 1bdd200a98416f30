"""What the bench is set to: the values of one spec, as the user typed them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from prunelab.errors import InputError, SpecError
from prunelab.files import Json, working_folder
from prunelab.specs.budgets import BUDGETS
from prunelab.specs.catalogue import DIGITS_DATA, DIGITS_MODEL, METHODS
from prunelab.specs.jobs import KINDS, TABLE_KEYS, ReadingSettings, RecipeSettings, Spec, Training
from prunelab.specs.load import (
    REPEATED_KEYS,
    anchored,
    as_text,
    load_spec,
    read_values,
    spec_fields,
    to_command,
    without_idle_keys,
)
from prunelab.specs.probing import Prompts
from prunelab.specs.studies import SELECTION_PROBLEMS
from prunelab.specs.sweeps import swept
from prunelab.specs.tasks import TASK_RULES, TaskRules
from prunelab.specs.values import Named, as_list
from prunelab_tui.library import Size, size_of
from prunelab_tui.memory import Memory

SWEEPING = ("study", "probe", "prune")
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
    "probe": ("pruned", *LANGUAGE_KEYS, "language", "limit", "recovery"),
    "study": (),
    "shrink": ("export_format", "out", "use", "stock"),
}
PRUNING_KEYS = {"method", *RecipeSettings.model_fields} - set(ReadingSettings.model_fields)
HIDDEN_KEYS = ("format", "fingerprints")  # prunelab sets these itself
SEPARATOR = ";"  # between sources, whose own names may hold commas


class Form:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.values: Json = {}
        self.cursor, self.pins, self.auto = 0.5, set[float](), False
        self._left_as: dict[str, Json] = {}
        self._subject: Json = {}  # the model and data that the user chose last, with the kind of job that was for
        self._size: tuple[str, Size | None] = ("", None)
        self.switch("study")

    @property
    def kind(self) -> str:
        return self.values["kind"]

    @property
    def size(self) -> Size | None:
        if (name := self.text("model")) != self._size[0]:
            self._size = name, size_of(name)
        return self._size[1]

    @property
    def rules(self) -> TaskRules | None:
        """The rules of the model's kind, if its files are on this machine to tell that."""
        if self.kind == "probe":
            return TASK_RULES["language"]
        return TASK_RULES[size.task] if (size := self.size) else None

    def load(self, values: Json) -> None:
        self.values = {key: value for key, value in values.items() if key not in HIDDEN_KEYS and value is not None}
        given = self.values.pop("sparsity", [])
        self.auto, self._steps_take_slider, self._size = given == "auto", bool(given), ("", None)
        if sparsities := [] if self.auto else as_list(given):
            self.cursor, self.pins = sparsities[-1], set(sparsities[:-1])

    def load_spec(self, spec: Spec, **changed: Any) -> None:
        self._leave()
        self.load(spec.model_dump(exclude_defaults=True) | spec.model_dump(include={"kind", "sparsity"}) | changed)
        self._choose_subject()

    def load_runs(self, values: Json) -> None:
        """From a spec's values, which may be a sweep of prunes."""
        specs: list[Any] = [load_spec(each) for each in swept(values)]
        if len(specs) == 1:
            return self.load_spec(specs[0])
        self.load_spec(specs[0], sparsity=[each.sparsity for each in specs], out=values.get("out"))

    def switch(self, kind: str) -> None:
        """Each kind of job comes back as it was left, but with the user's model and data if they suit it."""
        self._leave()
        start = self._left_as.get(kind) or STARTING_POINTS[kind]
        self.load(read_values(start) if isinstance(start, str) else start)
        for key, value in _carried(self._subject, kind).items():
            self._put(key, value)

    def _leave(self) -> None:
        if self.values:
            slider = {"sparsity": "auto" if self.auto else [*sorted(self.pins), self.cursor]}
            has_slider = not self.fixed_sparsity or self._steps_take_slider
            self._left_as[self.kind] = self.values | (slider if has_slider else {})

    def _choose_subject(self) -> None:
        self._subject = {key: self.values[key] for key in ("kind", "model", "data") if key in self.values}

    def memory(self) -> Json:
        self._leave()
        jobs = {kind: _without_secrets(values) for kind, values in self._left_as.items()}
        return {"folder": _here(), "kind": self.kind, "jobs": jobs, "subject": _without_secrets(self._subject)}

    def restore(self, memory: Memory) -> None:
        def settled(values: Json) -> Json:
            """What was typed in another folder still names the same files."""
            return values if memory.folder == _here() else anchored(values, Path(memory.folder))

        jobs = {kind: settled(values) for kind, values in memory.jobs.items() if values["kind"] == kind in KINDS}
        self._left_as, self._subject = jobs, settled(memory.subject)
        self.load(jobs[memory.kind])

    @property
    def fixed_sparsity(self) -> str | None:
        """Why the slider has no say, if it has none."""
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
        return sorted({self.cursor, *self.pins}) if self.kind in SWEEPING else [self.cursor]

    def _with_slider(self, sparsities: list[float]) -> Json:
        values = dict(self.values)
        if not self.fixed_sparsity:
            values["sparsity"] = "auto" if self.auto and self.kind == "study" else sparsities
        if values.get("pruned"):  # it is probed as it is
            values = {key: value for key, value in values.items() if key not in PRUNING_KEYS}
        return values

    def specs(self) -> list[Spec]:
        """A run each."""
        return [self._spec_of(each) for each in swept(self._with_slider(self.sparsities))]

    def spec(self, *, only_cursor: bool = False) -> Spec:
        """Of a sweep of prunes, the one at the slider's cursor."""
        (values,) = swept(self._with_slider([self.cursor] if only_cursor or self.kind == "prune" else self.sparsities))
        return self._spec_of(values)

    def _spec_of(self, values: Json) -> Spec:
        """A setting that has no effect stays in the form, where the options list it as such, but is not sent."""
        return load_spec(without_idle_keys(values, self.rules))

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
        return (Prompts if tables[1:] else Training if tables else KINDS[self.kind]).model_fields[name]

    def get(self, key: str) -> Any:
        *tables, name = key.split(".")
        table, field = self.values, self.field(key)
        for each in tables:
            table = table.get(each, {})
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
        """An empty text means the default."""
        if key == "kind":
            return self.switch(value)
        self._put(key, value)
        if key in ("model", "data"):
            self._choose_subject()

    def is_set(self, key: str) -> bool:
        return key.partition(".")[0] in self.values

    def _put(self, key: str, value: Any) -> None:
        before = self.size
        if isinstance(value, str) and key in REPEATED_KEYS and self.is_list(key):
            value = [each.strip() for each in value.split(SEPARATOR) if each.strip()] or ""
        if self.kind == "shrink" and key in BUDGETS and value != "":
            self.values = {name: each for name, each in self.values.items() if name not in BUDGETS}
        self.values = _with(self.values, key.split("."), value)
        if key == "model" and before and self.size and before.takes_data != self.size.takes_data:
            self._adopt(takes_data=self.size.takes_data)
        elif key == "structure" and self.kind == "study":  # each has scorers of its own
            self.values = {name: each for name, each in self.values.items() if name not in ("signal", "baselines")}
        elif key == "structure" and value in METHODS and self.values.get("method") not in METHODS[value]:
            self.values["method"] = next(iter(METHODS[value]))

    def is_list(self, key: str) -> bool:
        return "list" in str(self.field(key).annotation)

    def choices(self, key: str) -> list[Any]:
        """The values that the arrow keys step through."""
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
        own = [key for key in fields if key not in ("model", "data", "sparsity", *TABLE_KEYS)]
        training = [f"finetune.{key}" for key in Training.model_fields] if "finetune" in fields else []
        languages = ["default", *self.values.get("prompts", {})] if "prompts" in fields else []
        prompts = [f"prompts.{each}.{key}" for each in dict.fromkeys(languages) for key in Prompts.model_fields]
        return own + training + prompts

    def panel_keys(self) -> tuple[str, ...]:
        if self.values.get("pruned"):
            return tuple(key for key in PANEL_KEYS[self.kind] if key not in PRUNING_KEYS)
        takes_data = self.size.takes_data if self.size else "data" in self.values
        return DATA_PRUNE_KEYS if self.kind == "prune" and takes_data else PANEL_KEYS[self.kind]

    def _adopt(self, *, takes_data: bool) -> None:
        """Drop what a prune of the other sort of model was set to."""
        if self.kind == "prune":
            stale = ("data", *DATA_PRUNE_KEYS) if not takes_data else PANEL_KEYS["prune"]
            self.values = {key: value for key, value in self.values.items() if key not in stale}
            if not self.values.get("steps"):
                self.values |= {"method": "reconstruct"} if takes_data else {"method": "wanda"}


def _here() -> str:
    try:
        return str(working_folder())
    except InputError:
        return ""


def _without_secrets(values: Json) -> Json:
    """A spec refuses a URL with a password or a query, but it stays in its field until it is mended."""
    return {key: value for key, value in values.items() if not re.search(r"(?i)https?://\S*[@?]", str(value))}


def _carried(subject: Json, kind: str) -> Json:
    """What of the user's model and data suits this kind of job."""
    if "model" not in subject:
        return {}
    if kind == (source := subject["kind"]):
        return {}  # it was left with them
    size, data = size_of(str(subject["model"])), subject.get("data")
    is_language = not size.takes_data if size else source == "probe" or (source == "prune" and not data)
    if kind in (("study", "finetune") if is_language else ("probe",) if size else ()):
        return {}
    if is_language and kind == "prune":
        return {"model": subject["model"], "data": ""}
    if not data or (is_language and (source == "study" or data == DIGITS_DATA)):
        return {"model": subject["model"]} | ({"data": ""} if kind == "shrink" else {})
    return {"model": subject["model"], "data": data if kind == "probe" or isinstance(data, str) else data[0]}


def _with(table: Json, path: list[str], value: Any) -> Json:
    inner = (_with(table.get(path[0], {}), path[1:], value) or "") if path[1:] else value
    return {key: each for key, each in (table | {path[0]: inner}).items() if each != ""}


def _names_in(parts: Iterable[Any]) -> tuple[str, ...]:
    for part in parts:
        if isinstance(reader := getattr(part, "func", None), Named):
            return reader.known
        if found := _names_in(get_args(part)):
            return found
    return ()
