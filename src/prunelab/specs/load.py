"""From a preset, a TOML file or plain values to a validated spec, and back."""

import json
import os
import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import platformdirs
import tomli_w

from prunelab.errors import InputError, SpecError, unknown_name
from prunelab.files import (
    Json,
    did_you_mean,
    is_utf8,
    read_text,
    user_path,
    working_folder,
)
from prunelab.specs.idle import refuse_idle_keys, unused_keys, unused_with_any_model
from prunelab.specs.jobs import FORMAT, MAX_CELLS, TABLE_KEYS, Spec, Training, cell_count, spec_class
from prunelab.specs.names import refuse_control_characters, refuse_misleading_out
from prunelab.specs.needs import refuse_unused
from prunelab.specs.probing import Prompts
from prunelab.specs.sources import OWN_NAMES, SOURCE_KEYS, check_sources, names_in, refuse_shared_encoding
from prunelab.specs.sweeps import swept
from prunelab.specs.tasks import TaskRules
from prunelab.specs.values import validated

MAX_SPEC_MIB = 1
MAX_NESTING = 8
MAX_RUNS = 100
REPEATED_KEYS = ("data", "calibration_questions", "pruned")


def user_presets_dir() -> Path:
    return user_path(os.environ.get("PRUNELAB_PRESETS") or platformdirs.user_config_path("prunelab") / "presets")


def presets() -> dict[str, Path]:
    """The shipped presets and the user's own, by name."""
    package = Path(__file__).parents[1]
    shipped = package / "presets" if (package / "presets").is_dir() else package.parents[1] / "presets"
    return {path.stem: path for folder in (shipped, user_presets_dir()) for path in sorted(folder.glob("*.toml"))}


def preset_summary(path: Path) -> str:
    """The comment on a preset's first line."""
    first = path.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
    return first.removeprefix("#").strip() if first.startswith("#") else ""


def read_values(source: str | Path) -> Json:
    """What a preset or TOML file says of one run."""
    first, *others = read_runs(source)
    if others:
        raise InputError(f"{source} holds {1 + len(others)} runs. Give one, as {source}:1, or all to `prunelab run`.")
    return first


def read_runs(source: str | Path) -> list[Json]:
    """Each table of `[[runs]]` on top of the keys outside them; `SOURCE:2` is the second alone.

    Paths are taken from the file's folder where they exist there.
    """
    name, _, number = str(source).rpartition(":")
    if name and number.isdecimal() and not Path(source).is_file():
        if not 1 <= int(number) <= len(runs := read_runs(name)):
            raise InputError(f"{name} has no run {number}. Its runs are numbered from 1 to {len(runs)}.")
        return [runs[int(number) - 1]]
    path = user_path(source)
    if not path.is_file():
        known = presets()
        if str(source) not in known and (path.suffix or len(path.parts) > 1):
            raise InputError(f"There is no spec file {source}.{did_you_mean(str(source))}")
        if str(source) not in known:
            raise InputError(unknown_name("preset", str(source), known))
        path = known[str(source)]
    try:
        values = _tidy(tomllib.loads(read_text(path, MAX_SPEC_MIB)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    runs = values.pop("runs", [{}])
    if not isinstance(runs, list) or not 0 < len(runs) <= MAX_RUNS or not all(isinstance(each, dict) for each in runs):
        raise SpecError({"runs": f"give 1 to {MAX_RUNS} tables, each headed [[runs]]."})
    folder = (working_folder() / path).parent
    merged = [anchored(_with_export_format(deepcopy(values) | own), folder) for own in runs]
    if len(runs) == 1:
        return merged
    # A key above the runs may serve only some of them. One that serves none stays, and is refused.
    used = [_keys_in_use(each) for each in merged]
    shared = set(values) & set().union(*used)
    return [
        {key: value for key, value in each.items() if not in_use or key in in_use or key in own or key not in shared}
        for each, own, in_use in zip(merged, runs, used, strict=True)
    ]


def single_runs() -> dict[str, str]:
    """The presets by name, each with its summary. One of several runs stands as NAME:1, NAME:2 and so on."""
    found: dict[str, str] = {}
    for name, path in presets().items():
        try:
            count = len(read_runs(path))
        except InputError:  # loading it will say why
            count = 1
        names = [name] if count == 1 else [f"{name}:{number + 1}" for number in range(count)]
        found |= dict.fromkeys(names, preset_summary(path))
    return found


def _with_export_format(values: Json) -> Json:
    """As a number, `format` is the spec's own version. As a name it is what the flag --format sets."""
    if not isinstance(name := values.get("format"), str) or not name[:1].isalpha():
        return values
    return {key: value for key, value in values.items() if key != "format"} | {"export_format": name}


def load_spec(source: str | Path | Mapping[str, Any], /, **overrides: Any) -> Spec:
    """A validated spec from a preset's name, a TOML file or a mapping, with `overrides` on top."""
    base = _with_export_format(dict(source)) if isinstance(source, Mapping) else read_values(source)
    return overridden_spec(base, base | _with_export_format(overrides))


def specs_of(base: Json, flags: Json, settings: Sequence[str]) -> list[Spec]:
    """Return the spec of each run that a command asks for: `base` changed by its flags and its KEY=VALUE settings."""
    if both := [key for key in map(_setting_key, settings) if key in flags]:
        raise InputError(f"--{flag_of(both[0])} and --set both give {both[0]}. Keep one.")
    return [overridden_spec(base, values) for values in swept(with_settings(base | flags, settings))]


def overridden_spec(base: Json, values: Json) -> Spec:
    """Return the spec of a new run, whose `values` are those of a preset or file, `base`, with the user's changes.

    A setting that would do nothing is refused, unless it comes from `base` and only the changes made it idle.
    """
    spec = _settled(values := _with_export_format(values))
    inherited = {key for key in base if values.get(key) == base[key]}
    if values != base and (left_over := unused_with_any_model(spec) & inherited):
        left_over &= _keys_in_use(base)
        spec = _settled({key: value for key, value in values.items() if key not in left_over})
    refuse_idle_keys(spec)
    if not spec.slurm:  # even at its default value, such a flag shows that the run was meant for a cluster
        given = [key for key, value in values.items() if value is not None and key not in inherited]
        refuse_unused({key: "--slurm" for key in given if key.startswith("slurm_")})
    refuse_shared_encoding(spec)
    return spec


def derived_spec(values: Json, /, **changes: Any) -> Spec:
    """Return a spec that prunelab makes from the settings of another job, without those that it has no use for."""
    return _settled(without_idle_keys(values | changes))


def without_idle_keys(values: Json, rules: TaskRules | None = None) -> Json:
    """`rules` are those of the model's kind, if that is known."""
    spec = _settled(values)
    idle = unused_with_any_model(spec)
    with suppress(InputError):  # the run will say why this kind of model cannot take the spec
        idle |= set(unused_keys(spec, rules))
    return {key: value for key, value in values.items() if key not in idle}


def _keys_in_use(values: Json) -> set[str]:
    """Return the keys that have an effect in a run of these values, or none if they are not yet a whole spec."""
    try:
        return set(values) - unused_with_any_model(validate(_with_paths(swept(values)[0])))
    except InputError:
        return set()


def _with_paths(values: Json) -> Json:
    texts = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
    return anchored(texts, working_folder())


def _settled(values: Json) -> Spec:
    """Return the spec of these values with absolute paths, once its names and files are checked."""
    values = _with_paths(values)
    _refuse_broken_text(values)
    if isinstance(values.get("out"), str) and values["out"]:
        values["out"] = str(_resolved(user_path(values["out"])))
        _refuse_broken_text({"out": values["out"]})  # the working folder's name is now part of it
    spec = validate(values)
    refuse_control_characters(spec)
    refuse_misleading_out(spec)
    check_sources(spec)
    return spec


def _refuse_broken_text(values: Json) -> None:
    texts = {key: json.dumps(value, ensure_ascii=False, default=str) for key, value in values.items()}
    if broken := [key for key, text in texts.items() if not is_utf8(text)]:
        raise SpecError(dict.fromkeys(broken, "it holds a name or text that is not UTF-8. Rename or retype it."))


def _resolved(out: Path) -> Path:
    try:
        return out.resolve()
    except (RuntimeError, OSError, ValueError) as error:
        raise SpecError({"out": f"cannot follow {out}: {error}."}) from None


def validate(values: Mapping[str, Any]) -> Spec:
    """Return the spec of these values, without the checks that only a new run gets, so that every stored run opens."""
    fields = dict(values)
    if (version := fields.pop("format", FORMAT)) != FORMAT:
        raise SpecError({"format": f"this prunelab reads format {FORMAT}, not {version!r}. Upgrade prunelab."})
    kind = spec_class(fields.pop("kind", None))
    spec = validated(kind, fields, finetune=Training, prompts=Prompts)
    if cell_count(spec) > MAX_CELLS:
        raise SpecError(
            {"": f"{cell_count(spec):,} combinations of settings are over the limit of {MAX_CELLS:,}. Split the run."}
        )
    return spec


def with_settings(values: Json, settings: Iterable[str]) -> Json:
    """`values` changed by KEY=VALUE settings. A dotted key reaches into a table."""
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


def _setting_key(setting: str) -> str:
    key = _key(setting.partition("=")[0])
    return "export_format" if key == "format" else key


def _numbered_step(values: Json, path: list[str]) -> Json:
    steps = values.get("steps")
    numbered = {str(number): step for number, step in enumerate(steps if isinstance(steps, list) else [], 1)}
    if not isinstance(step := numbered.get(".".join(path)), dict):
        raise InputError(f"--set takes steps.NUMBER.KEY, counting from 1. This spec has {len(numbered)} steps.")
    return step


def _setting_value(text: str) -> Any:
    # Other values stay text, which the spec's own fields read: `out=007` must not become 7.
    if text.startswith(("[", "{", '"', "'")):
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            pass
    return text or None


def spec_fields(spec: Spec, *, complete: bool = True) -> Json:
    return {"format": FORMAT, "kind": spec.kind} | spec.model_dump(exclude_none=True, exclude_defaults=not complete)


def to_toml(spec: Spec, *, complete: bool = True) -> str:
    return tomli_w.dumps(spec_fields(spec, complete=complete))


def flag_of(key: str) -> str:
    return "format" if key == "export_format" else key.replace("_", "-")


def to_command(spec: Spec, **changed: Any) -> str:
    """The shell command that runs this spec."""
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
    """A value as it is typed after a flag or into a field."""
    if isinstance(value, dict):
        return ",".join(f"{key}={each}" for key, each in value.items())
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def _dotted(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [each for name, inner in value.items() for each in _dotted(f"{key}.{name}", inner)] or [f"{key}={{}}"]
    return [f"{key}={_inline(value)}"]


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_inline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def _key(name: str) -> str:
    return name.strip().casefold().replace("-", "_")


def _tidy(value: Any, depth: int = 0) -> Any:
    """Keys spelt as flags are (`proxy-size`, any case) mean the same."""
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, list | tuple):
        return [_tidy(each, depth + 1) for each in value]
    if not isinstance(value, dict):
        return value
    tidy = {_key(key): _tidy(each, depth + 1) for key, each in value.items()}
    if len(tidy) < len(value):
        raise InputError(f"One of the keys {', '.join(value)} is given twice, in different spellings. Keep one.")
    return tidy


def anchored(values: Json, folder: Path) -> Json:
    """Paths made absolute, since the worker may run elsewhere."""

    def anchor(name: Any) -> Any:
        if isinstance(name, list | tuple):
            return [anchor(each) for each in name]
        if not isinstance(name, str | Path) or not name or name in OWN_NAMES:
            return name
        path = folder / user_path(name)
        return str(path.resolve()) if os.path.exists(path) else str(name)  # noqa: PTH110 (never raises)

    settled = {key: anchor(value) if key in SOURCE_KEYS else value for key, value in values.items()}
    if isinstance(steps := values.get("steps"), list | tuple):
        tables = [{key: each for key, each in _tidy(step).items() if each is not None} for step in _tables(steps)]
        settled["steps"] = [anchored(table, folder) for table in tables]
    return settled


def _tables(steps: Iterable[Any]) -> list[Json]:
    if not all(isinstance(step, Mapping) for step in steps):
        raise SpecError({"steps": 'each step is a table, such as {step = "zeros", sparsity = 0.5}.'})
    return [dict(step) for step in steps]
