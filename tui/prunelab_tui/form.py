"""What the bench is set to: the values of one spec, as the user typed them."""

from collections.abc import Iterable
from typing import Any, get_args

from prunelab.errors import SpecError
from prunelab.files import Json
from prunelab.specs.budgets import BUDGETS
from prunelab.specs.catalogue import DIGITS_DATA, DIGITS_MODEL, METHODS
from prunelab.specs.jobs import KINDS, Spec, Training
from prunelab.specs.load import REPEATED_KEYS, as_text, load_spec, read_values
from prunelab.specs.probing import Prompts
from prunelab.specs.studies import SELECTION_PROBLEMS
from prunelab.specs.values import Named, as_list

SWEEPING = ("study", "probe")
STARTING_POINTS: dict[str, str | Json] = {
    "study": "plateau-demo",
    "probe": "illusion-demo",
    "prune": {"kind": "prune", "model": DIGITS_MODEL, "data": DIGITS_DATA, "method": "reconstruct", "sparsity": 0.7},
    "finetune": {
        "kind": "finetune",
        "model": "facebook/dinov2-small",
        "data": DIGITS_DATA,
        "image_size": 56,
        "epochs": 1,
    },
    "shrink": "shrink-digits",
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
    "probe": (*LANGUAGE_KEYS, "pruned", "language", "limit", "recovery"),
    "study": (),
    "shrink": ("export_format", "out", "use", "stock"),
}
SEPARATOR = ";"  # between sources, whose own names may hold commas


class Form:
    def __init__(self) -> None:
        self.values: Json = {}
        self.cursor, self.pins, self.auto = 0.5, set[float](), False
        self._left_as: dict[str, Json] = {}
        self.switch("study")

    @property
    def kind(self) -> str:
        return self.values["kind"]

    def load(self, values: Json) -> None:
        self.values = {key: value for key, value in values.items() if key != "format" and value is not None}
        given = self.values.pop("sparsity", [])
        self.auto, self._steps_take_slider = given == "auto", bool(given)
        if sparsities := [] if self.auto else as_list(given):
            self.cursor, self.pins = sparsities[-1], set(sparsities[:-1])

    def load_spec(self, spec: Spec) -> None:
        self.load(spec.model_dump(exclude_defaults=True) | spec.model_dump(include={"kind", "sparsity"}))

    def switch(self, kind: str) -> None:
        """Each kind of job comes back as it was left."""
        if self.values:
            slider = {"sparsity": "auto" if self.auto else [*self.pins, self.cursor]}
            self._left_as[self.kind] = self.values | (
                {} if self.fixed_sparsity and not self._steps_take_slider else slider
            )
        start = self._left_as.get(kind) or STARTING_POINTS[kind]
        self.load(read_values(start) if isinstance(start, str) else start)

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

    def spec(self) -> Spec:
        values = dict(self.values)
        if not self.fixed_sparsity:
            sweep = "auto" if self.auto and self.kind == "study" else self.sparsities
            values["sparsity"] = sweep if self.kind in SWEEPING else self.cursor
        if values.get("pruned"):
            values.pop("method", None)
        return load_spec(values)

    def problems(self) -> dict[str, str]:
        try:
            self.spec()
        except SpecError as error:
            return error.problems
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
        if isinstance(value, str) and key in REPEATED_KEYS and self.is_list(key):
            value = [each.strip() for each in value.split(SEPARATOR) if each.strip()] or ""
        if self.kind == "shrink" and key in BUDGETS and value != "":
            self.values = {name: each for name, each in self.values.items() if name not in BUDGETS}
        self.values = _with(self.values, key.split("."), value)
        if key == "structure" and self.kind == "study":  # each has scorers of its own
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
        own = [
            key for key in fields if key not in ("kind", "model", "data", "sparsity", "prompts", "finetune", "steps")
        ]
        machine = [key for key in own if key.startswith(("slurm", "allow", "trust"))]
        training = [f"finetune.{key}" for key in Training.model_fields] if "finetune" in fields else []
        languages = ["default", *self.values.get("prompts", {})] if "prompts" in fields else []
        prompts = [f"prompts.{each}.{key}" for each in dict.fromkeys(languages) for key in Prompts.model_fields]
        return [key for key in own if key not in machine] + training + prompts + machine

    def panel_keys(self, *, takes_data: bool) -> tuple[str, ...]:
        return DATA_PRUNE_KEYS if self.kind == "prune" and takes_data else PANEL_KEYS[self.kind]

    def adopt(self, *, takes_data: bool) -> None:
        """Drop what a prune of the other sort of model was set to."""
        if self.kind == "prune":
            stale = ("data", *DATA_PRUNE_KEYS) if not takes_data else PANEL_KEYS["prune"]
            self.values = {key: value for key, value in self.values.items() if key not in stale}
            if not self.values.get("steps"):
                self.values |= {"method": "reconstruct"} if takes_data else {"method": "wanda"}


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
