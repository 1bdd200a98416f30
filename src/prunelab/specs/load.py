"""From a preset, a TOML file or plain values to a validated spec, and back."""

import json
import os
import shlex
import tomllib
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import platformdirs
import tomli_w

from prunelab.errors import InputError, SpecError, unknown_name
from prunelab.files import Json, did_you_mean, is_utf8, read_text, user_path, working_folder
from prunelab.specs.choices import RESERVED_NAMES
from prunelab.specs.jobs import FORMAT, KINDS, TABLE_KEYS, Spec, cell_count
from prunelab.specs.needs import refuse_unused
from prunelab.specs.probing import Prompts
from prunelab.specs.settings import Training
from prunelab.specs.sources import SOURCE_KEYS, check_names, file_ending, refuse_shared_encoding
from prunelab.specs.tasks import TaskRules
from prunelab.specs.unused import refuse_unused_keys, unused_keys, unused_with_any_model
from prunelab.specs.values import as_list, names_in, parse_sparsity, validated

MAX_SPEC_MIB = 1
MAX_NESTING = 8
MAX_RUNS = 100
MAX_CELLS = 10_000
REPEATED_KEYS = ("data", "calibration_questions", "pruned")


def runs_by_sparsity(values: Json) -> list[Json]:
    """Return the values of a run for each sparsity of a prune, which goes in its export's name: small-0.5.onnx."""
    if str(values.get("kind")).casefold() != "prune" or values.get("sparsity") is None:
        return [values]
    try:
        sparsities = sorted(set(map(parse_sparsity, as_list(values["sparsity"]))))
    except ValueError:
        return [values]  # Its spec will say what is wrong.
    runs = [values | {"sparsity": sparsity} for sparsity in sparsities]
    if len(runs) > 1 and values.get("out"):
        return [run | {"out": _numbered(str(run["out"]), run["sparsity"])} for run in runs]
    return runs or [values]


def _numbered(out: str, sparsity: float) -> str:
    if Path(out).name in ("", "..", "~"):  # These have no name to add to.
        return f"{out.rstrip('/')}/{sparsity:g}"
    return f"{out.rstrip('/').removesuffix(file_ending(out))}-{sparsity:g}{file_ending(out)}"


def user_presets_dir() -> Path:
    return user_path(os.environ.get("PRUNELAB_PRESETS") or platformdirs.user_config_path("prunelab") / "presets")


def presets() -> dict[str, Path]:
    """Return the shipped presets and the user's own, by name."""
    package = Path(__file__).parents[1]
    shipped = package / "presets" if (package / "presets").is_dir() else package.parents[1] / "presets"
    return {path.stem: path for folder in (shipped, user_presets_dir()) for path in sorted(folder.glob("*.toml"))}


def preset_summary(path: Path) -> str:
    """Return the comment on a preset's first line."""
    first = path.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
    return first.removeprefix("#").strip() if first.startswith("#") else ""


def read_values(source: str | Path) -> Json:
    """Return the values of a preset or TOML file that holds one run."""
    first, *others = read_runs(source)
    if others:
        raise InputError(f"{source} holds {1 + len(others)} runs. Give one, as {source}:1, or all to `prunelab run`.")
    return first


def read_runs(source: str | Path) -> list[Json]:
    """Return each table of `[[runs]]` on top of the keys outside them. `SOURCE:2` is the second alone.

    Paths are taken from the file's folder where they exist there.
    """
    name, _, number = str(source).rpartition(":")
    if name and number.isdecimal() and not Path(source).is_file():
        runs = read_runs(name)
        if not 1 <= int(number) <= len(runs):
            raise InputError(f"{name} has no run {number}. Its runs are numbered from 1 to {len(runs)}.")
        return [runs[int(number) - 1]]
    path = user_path(source)
    if not path.is_file():
        if str(source) in presets():
            path = presets()[str(source)]
        elif path.suffix or len(path.parts) > 1:
            raise InputError(f"There is no spec file {source}.{did_you_mean(str(source))}")
        else:
            raise InputError(unknown_name("preset", str(source), presets()))
    try:
        values = _tidy(tomllib.loads(read_text(path, MAX_SPEC_MIB)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    tables = values.pop("runs", [{}])
    if not isinstance(tables, list) or not 0 < len(tables) <= MAX_RUNS or {type(table) for table in tables} != {dict}:
        raise SpecError({"runs": f"give 1 to {MAX_RUNS} tables, each headed [[runs]]."})
    folder = (working_folder() / path).parent
    runs = [with_absolute_paths(_with_export_format(deepcopy(values) | table), folder) for table in tables]
    if len(runs) == 1:
        return runs
    # A key above the runs may serve only some of them. One that serves none stays, and is refused.
    used_by_run = [_keys_in_use(run) for run in runs]
    shared = set(values) & set().union(*used_by_run)
    return [
        without(run, shared - used - table.keys()) if used else run
        for run, table, used in zip(runs, tables, used_by_run, strict=True)
    ]


def single_runs() -> dict[str, str]:
    """Return each preset's summary by its name. One of several runs stands as NAME:1, NAME:2 and so on."""
    summaries: dict[str, str] = {}
    for name, path in presets().items():
        count = 1
        with suppress(InputError):  # Loading it will say why.
            count = len(read_runs(path))
        names = [name] if count == 1 else [f"{name}:{number + 1}" for number in range(count)]
        summaries |= dict.fromkeys(names, preset_summary(path))
    return summaries


def without(values: Json, keys: Container[str]) -> Json:
    return {key: value for key, value in values.items() if key not in keys}


def _with_export_format(values: Json) -> Json:
    """Store a `format` that is a name as `export_format`. As a number, it is the spec's own version."""
    name = values.get("format")
    is_name = isinstance(name, str) and name[:1].isalpha()
    return without(values, {"format"}) | {"export_format": name} if is_name else values


def load_spec(source: str | Path | Mapping[str, Any], /, **overrides: Any) -> Spec:
    """Return a validated spec from a preset's name, a TOML file or a mapping, with `overrides` on top."""
    base = _with_export_format(dict(source)) if isinstance(source, Mapping) else read_values(source)
    return overridden_spec(base, base | _with_export_format(overrides))


def specs_of(base: Json, flags: Json, settings: Sequence[str]) -> list[Spec]:
    """Return the spec of each run that a command asks for: `base` changed by its flags and its KEY=VALUE settings."""
    keys = [_key(setting.partition("=")[0]) for setting in settings]
    if both := [key for key in flags if key in keys or flag_of(key) in keys]:
        raise InputError(f"--{flag_of(both[0])} and --set both give {both[0]}. Keep one.")
    return [overridden_spec(base, values) for values in runs_by_sparsity(with_settings(base | flags, settings))]


def overridden_spec(base: Json, values: Json) -> Spec:
    """Return the spec of a new run, whose `values` are those of a preset or file, `base`, with the user's changes.

    A setting that would do nothing is refused, unless it comes from `base` and only the changes took its effect away.
    """
    values = _with_export_format(values)
    spec = _checked_spec(values)
    inherited = {key for key in base if values.get(key) == base[key]}
    if values != base and (left_over := unused_with_any_model(spec) & inherited):
        spec = _checked_spec(without(values, left_over & _keys_in_use(base)))
    refuse_unused_keys(spec)
    if not spec.slurm:  # Even at its default value, such a flag shows that the run was meant for a cluster.
        given = [key for key, value in values.items() if value is not None and key not in inherited]
        refuse_unused({key: "--slurm" for key in given if key.startswith("slurm_")})
    refuse_shared_encoding(spec)
    return spec


def derived_spec(values: Json, /, **changes: Any) -> Spec:
    """Return a spec that prunelab makes from the settings of another job, without those that it has no use for."""
    return _checked_spec(without_unused_keys(values | changes))


def without_unused_keys(values: Json, rules: TaskRules | None = None) -> Json:
    """Drop the keys that would have no effect. `rules` are those of the model's kind, if that is known."""
    spec = _checked_spec(values)
    unused = unused_with_any_model(spec)
    with suppress(InputError):  # The run will say why this kind of model cannot take the spec.
        unused.update(unused_keys(spec, rules))
    return without(values, unused)


def _keys_in_use(values: Json) -> set[str]:
    """Return the keys that have an effect in a run of these values, or none if they are not yet a whole spec."""
    try:
        return set(values) - unused_with_any_model(
            validate(with_absolute_paths(runs_by_sparsity(values)[0], working_folder()))
        )
    except InputError:
        return set()


def _checked_spec(values: Json) -> Spec:
    """Return the spec of these values with absolute paths, once its names and files are checked."""
    values = with_absolute_paths(values, working_folder())
    out = values.get("out")
    if out and isinstance(out, str) and is_utf8(out):
        path = user_path(out)
        try:
            values["out"] = str(path.resolve())
        except (RuntimeError, OSError, ValueError) as error:
            raise SpecError({"out": f"cannot follow {path}: {error}."}) from None
    texts = {key: json.dumps(value, ensure_ascii=False, default=str) for key, value in values.items()}
    if broken := [key for key, text in texts.items() if not is_utf8(text)]:
        raise SpecError(dict.fromkeys(broken, "it holds a name or text that is not UTF-8. Rename or retype it."))
    spec = validate(values)
    check_names(spec)
    return spec


def validate(values: Mapping[str, Any]) -> Spec:
    """Return the spec of these values, without the checks that only a new run gets, so that every stored run opens."""
    fields = dict(values)
    if (version := fields.pop("format", FORMAT)) != FORMAT:
        raise SpecError({"format": f"this prunelab reads format {FORMAT}, not {version!r}. Upgrade prunelab."})
    kind = str(fields.pop("kind", None) or "")
    if kind.casefold() not in KINDS:
        problem = unknown_name("kind", kind, KINDS) if kind else f"missing. Write one of {', '.join(KINDS)}."
        raise SpecError({"kind": problem})
    spec = validated(KINDS[kind.casefold()], fields, finetune=Training, prompts=Prompts)
    if (count := cell_count(spec)) > MAX_CELLS:
        raise SpecError({"": f"{count:,} combinations of settings are over the limit of {MAX_CELLS:,}. Split the run."})
    return spec


def with_settings(values: Json, settings: Iterable[str]) -> Json:
    """Return `values` changed by KEY=VALUE settings. A dotted key reaches into a table."""
    values, texts = deepcopy(values), dict[str, str]()
    for setting in settings:
        key, equals, text = setting.partition("=")
        if texts.setdefault(_key(key), text) != text:
            raise InputError(f"--set gives {_key(key)} two values. Keep one.")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {setting!r}.")
        *tables, last = _key(key).split(".")
        if len(tables) > MAX_NESTING:
            raise InputError(f"--set {key[:40]}... is nested deeper than the limit of {MAX_NESTING} levels.")
        table = values
        if tables[:1] == ["steps"]:
            table, tables = _numbered_step(values, tables[1:]), []
        for name in tables:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[last] = _setting_value(text)
    return values


def _numbered_step(values: Json, path: list[str]) -> Json:
    steps = values.get("steps")
    numbered = {str(number): step for number, step in enumerate(steps if isinstance(steps, list) else [], 1)}
    if not isinstance(step := numbered.get(".".join(path)), dict):
        raise InputError(f"--set takes steps.NUMBER.KEY, counting from 1. This spec has {len(numbered)} steps.")
    return step


def _setting_value(text: str) -> Any:
    # Other values stay text, which the spec's own fields read: `out=007` must not become 7.
    if text.startswith(("[", "{", '"', "'")):
        with suppress(tomllib.TOMLDecodeError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
    return text or None


def spec_fields(spec: Spec, *, complete: bool = True) -> Json:
    return {"format": FORMAT, "kind": spec.kind} | spec.model_dump(exclude_none=True, exclude_defaults=not complete)


def to_toml(spec: Spec, *, complete: bool = True) -> str:
    return tomli_w.dumps(spec_fields(spec, complete=complete))


def flag_of(key: str) -> str:
    return "format" if key == "export_format" else key.replace("_", "-")


def to_command(spec: Spec, **changed: Any) -> str:
    """Return the shell command that runs this spec."""
    words = ["prunelab", spec.kind]
    for key, value in (spec.model_dump(exclude={"fingerprints"}, exclude_defaults=True) | changed).items():
        flag = flag_of(key)
        if key in TABLE_KEYS:
            words += [word for setting in _dotted(key, value) for word in ("--set", setting)]
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif key in REPEATED_KEYS:
            words += [word for name in names_in(value) for word in (f"--{flag}", name)]
        else:
            words += [f"--{flag}", as_text(value)]
    return shlex.join(words)


def as_text(value: Any) -> str:
    """Return a value as it is typed after a flag or into a field."""
    if isinstance(value, dict):
        return ",".join(f"{key}={entry}" for key, entry in value.items())
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def _dotted(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        settings = [setting for name, entry in value.items() for setting in _dotted(f"{key}.{name}", entry)]
        return settings or [f"{key}={{}}"]
    return [f"{key}={_inline(value)}"]


def _inline(value: Any) -> str:
    """Return a value as TOML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_inline(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def _key(name: str) -> str:
    return name.strip().casefold().replace("-", "_")


def _tidy(value: Any, depth: int = 0) -> Any:
    """Normalise the keys of nested tables, so that they may be spelt as flags are, in any letter case."""
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, list | tuple):
        return [_tidy(entry, depth + 1) for entry in value]
    if not isinstance(value, dict):
        return value
    tidy = {_key(key): _tidy(entry, depth + 1) for key, entry in value.items()}
    if len(tidy) < len(value):
        raise InputError(f"One of the keys {', '.join(value)} is given twice, in different spellings. Keep one.")
    return tidy


def with_absolute_paths(values: Json, folder: Path) -> Json:
    """Return `values` with the sources that exist in `folder` as absolute paths, since a worker may run elsewhere."""

    def anchor(name: Any) -> Any:
        if isinstance(name, list | tuple):
            return list(map(anchor, name))
        if not isinstance(name, str | Path) or not name or name in RESERVED_NAMES:
            return name
        path = folder / user_path(name)
        return str(path.resolve()) if os.path.exists(path) else str(name)  # noqa: PTH110 (never raises)

    values = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
    values |= {key: anchor(values[key]) for key in SOURCE_KEYS if key in values}
    if isinstance(steps := values.get("steps"), list | tuple):
        if not all(isinstance(step, Mapping) for step in steps):
            raise SpecError({"steps": 'each step is a table, such as {step = "zeros", sparsity = 0.5}.'})
        tables = [{key: value for key, value in _tidy(dict(step)).items() if value is not None} for step in steps]
        values["steps"] = [with_absolute_paths(table, folder) for table in tables]
    return values
