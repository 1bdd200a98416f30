"""The kinds of value in a spec, read the same from TOML, a flag or a field on the screen."""

import codecs
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from prunelab.errors import SpecError, unknown_name
from prunelab.files import encodings_by_name
from prunelab.specs.choices import FEATURES

MIN_BARE_BYTES = 10_000  # A smaller number without a unit is more likely megabytes or percent.
MAX_BARE_LIMIT = 0.2  # A larger limit on loss without a percent sign more likely counts percentage points.


class SpecTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


T = TypeVar("T", bound=SpecTable)


def validated(table: type[T], fields: Mapping[str, Any], **inner_tables: type[SpecTable]) -> T:
    """Return `table` with these fields, or raise pydantic's complaints in words that name the key and the remedy."""
    try:
        return table.model_validate(fields)
    except ValidationError as error:
        complaints = error.errors()
    problems: dict[str, str] = {}
    for complaint in complaints:
        # Beside the keys, a location has indices and pydantic's names for the members of a union.
        path = [part for part in complaint["loc"] if isinstance(part, str) and not re.search(r"\[|^constrained-", part)]
        key, cause = ".".join(path), complaint.get("ctx", {}).get("error")
        if isinstance(cause, SpecError):
            problems |= cause.problems
        elif complaint["type"] == "extra_forbidden":
            owner = table if len(path) == 1 else inner_tables[path[0]]
            problems[key] = unknown_name("key", path[-1], owner.model_fields)
        elif complaint["type"] == "missing":
            problems[key] = f"missing. {table.model_fields[path[0]].description}"
        else:
            problems.setdefault(key, str(cause or f"{complaint['msg']}, not {str(complaint['input'])[:60]!r}."))
    raise SpecError(problems)


def parse_share(value: Any) -> float:
    """Read 0.7 from `0.7` or `70%`."""
    text = str(value).strip()
    try:
        share = round(float(text.removesuffix("%")) / (100 if text.endswith("%") else 1), 10)
    except ValueError:
        raise ValueError(f"{text!r} is not a share. Write it as 0.7 or 70%.") from None
    if 1 < share < 100 and not text.endswith("%"):
        raise ValueError(f"{text} is above 1. Did you mean {share / 100:g} or {share:g}%?")
    if not 0 <= share <= 1:
        raise ValueError(f"{text} is not between 0 and 1. Write it as 0.7 or 70%.")
    return share


def parse_limit(value: Any) -> float:
    """Read a limit on the quality that may be lost: 0.01 from `1%` or `0.01`.

    A bare `0.5` could mean half a point or 50 points, so a large limit must have its percent sign.
    """
    text = str(value).strip()
    try:
        bare = float(text)
    except ValueError:
        return parse_share(text)
    if MAX_BARE_LIMIT < bare <= 100:
        points = f"{bare:g} point" if bare == 1 else f"{bare:g} points"
        as_share = f", or {100 * bare:g}% to allow {100 * bare:g}" if bare < 1 else ""
        raise ValueError(f"{text} is ambiguous. Write {bare:g}% to allow a loss of {points}{as_share}.")
    return parse_share(text)


def written_limit(limit: float) -> float | str:
    """Return a limit in a form that `parse_limit` reads back."""
    return f"{100 * limit:.10g}%" if limit > MAX_BARE_LIMIT else limit


def parse_sparsity(value: Any) -> float:
    share = parse_share(value)
    if share == 1:
        raise ValueError("a sparsity of 1 leaves nothing. Give one below 1, such as 0.7.")
    return share


def parse_size(value: Any) -> int | float:
    """Read bytes from `80MB` or `1.5 GiB`, or a share from `70%`."""
    text = str(value).strip()
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%|[kmgt]i?b|[kmgtb])?", text.casefold())
    if not match:
        raise ValueError(f"{text!r} is not a size. Write it as 80MB, 1.5GB or 70%.")
    number, unit = float(match[1]), match[2] or ""
    if unit == "%" or (not unit and number <= 1):
        size: float = parse_share(text)
    elif not unit and number < MIN_BARE_BYTES:
        raise ValueError(f"{text} has no unit. Did you mean {text}MB or {text}%?")
    else:
        size = round(number * (1024 if "i" in unit else 1000) ** ("kmgt".find(unit[:1] or "b") + 1))
        size = 2 if size == 1 else size  # One byte would be read back as 100%.
    if not size:
        raise ValueError("a size of 0 leaves nothing. Give one such as 80MB or 70%.")
    return size


def written_size(size: float) -> int | float | str:
    """Return a size in a form that `parse_size` reads back."""
    return f"{size}B" if 1 < size < MIN_BARE_BYTES else size


def as_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def names_in(value: Any) -> list[str]:
    """Return the names in a setting that may hold one, several or none."""
    return [name for name in (value if isinstance(value, list | tuple) else [value]) if isinstance(name, str)]


def distinct(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


@dataclass(frozen=True)
class Named:
    """A validator that reads one of the known names, in any letter case."""

    what: str
    known: Callable[[], Iterable[str]]  # This is called at each validation, so a table may gain entries later.

    def __call__(self, value: Any) -> str:
        for name in self.known():
            if name.casefold() == str(value).strip().casefold():
                return name
        raise ValueError(unknown_name(self.what, str(value), self.known()))


def one_of(what: str, *known: str) -> BeforeValidator:
    return BeforeValidator(Named(what, lambda: dict.fromkeys(known)))


def parse_feature(value: Any) -> str:
    if re.fullmatch(r"[\w.]+:\w+", str(value)):
        return str(value)
    return Named("feature", FEATURES.keys)(value)


def parse_grid(value: Any) -> list[float] | str:
    texts = [str(entry).casefold() for entry in as_list(value)]
    if not texts:
        raise ValueError("give at least one sparsity, or auto.")
    return "auto" if texts == ["auto"] else sorted(set(map(parse_sparsity, as_list(value))))


def parse_pattern(value: Any) -> str:
    text = str(value).replace(" ", "").casefold()
    match = re.fullmatch(r"(\d+):(\d+)", text)
    if text != "unstructured" and not (match and 0 < int(match[1]) < int(match[2])):
        raise ValueError(f"{value!r} is not a pattern. Write unstructured, or N:M to keep N of each M, such as 2:4.")
    return text


def n_and_m(pattern: str) -> tuple[int, int] | None:
    """Return N and M of an N:M pattern, or None for unstructured sparsity."""
    kept, _, group = pattern.partition(":")
    return (int(kept), int(group)) if group else None


def parse_devices(value: Any) -> str:
    names = [str(name).casefold() for name in as_list(value)]
    known = all(re.fullmatch(r"(cpu|cuda)(:\d+)?|mps", name) for name in names)
    if not names or not (known or names in (["auto"], ["all"])):
        raise ValueError(f"{value!r} is not a device. Write auto, all, cpu, mps, cuda:0 or a list like cuda:0,cuda:1.")
    return ",".join(names)


def parse_encodings(setting: str) -> str:
    def known(encoding: str) -> str:
        try:
            "".encode(encoding)  # This refuses codecs that are not for text, such as hex.
            return codecs.lookup(encoding).name
        except (LookupError, ValueError):
            raise ValueError(f"unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None

    encodings = {name: known(encoding) for name, encoding in encodings_by_name(setting).items()}
    if len(encodings) <= setting.count(","):
        raise ValueError(f"{setting!r} gives a file two encodings. Give each one, as in a.csv=cp1252,b.txt=utf-16.")
    return ",".join(f"{name}={encoding}" if name else encoding for name, encoding in encodings.items())


def parse_pairs(value: Any) -> Any:
    """Read a table from `question=Frage,answer=Antwort`."""
    if not isinstance(value, str):
        return value
    pairs = [part.partition("=") for part in as_list(value)]
    if not all(name for _, _, name in pairs):
        raise ValueError("write pairs such as question=Frage,answer=Antwort.")
    return {role.strip(): name.strip() for role, _, name in pairs}


Listed = BeforeValidator(as_list)
Distinct = AfterValidator(distinct)
Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=100_000_000)]
Encodings = Annotated[str, AfterValidator(parse_encodings)]
LanguageCode = Annotated[str, AfterValidator(str.casefold)]
Window = Annotated[int | None, Field(ge=2, le=1_048_576)]  # tokens
Share = Annotated[float, BeforeValidator(parse_share)]
Limit = Annotated[float, BeforeValidator(parse_limit), PlainSerializer(written_limit)]
Size = Annotated[int | float, BeforeValidator(parse_size), PlainSerializer(written_size)]
Sparsity = Annotated[float, BeforeValidator(parse_sparsity)]
# A text is not split at commas, since `xquad:en,de` is one source.
Sources = Annotated[list[Name], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Distinct]
