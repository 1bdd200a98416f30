"""A report or a card is meant for sharing, so it names files without their folders and servers without their hosts."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel

from prunelab.files import Json, cache_dir
from prunelab.runs.folder import Run
from prunelab.specs.jobs import Spec
from prunelab.specs.sources import SOURCE_KEYS

T = TypeVar("T")
LOOPBACK = ("localhost", "127.0.0.1", "::1")
SHARED_PROVENANCE = (
    *("device", "versions", "seed", "python", "dtype", "sizes", "memory_estimate"),
    *("prompts", "thinking", "chat_template"),
)


@dataclass(frozen=True)
class Redaction:
    """It replaces only the paths and hosts that the runs used, so a path in a prompt or a reply stays as it is."""

    replacements: dict[str, str]

    @staticmethod
    def of(*runs: Run) -> "Redaction":
        names = [name for run in runs for name in (*_names_in(run.spec.model_dump()), str(run.path))]
        names += [each["name"] for run in runs for each in run.provenance.get("inputs", {}).values()]
        return Redaction._of_names([*names, *(str(run.path.parent) for run in runs)])

    @staticmethod
    def of_spec(spec: Spec) -> "Redaction":
        return Redaction._of_names(_names_in(spec.model_dump()))

    @staticmethod
    def _of_names(names: Iterable[str]) -> "Redaction":
        replacements, hosts, namesakes = dict[str, str](), dict[str, str](), Counter[str]()
        # Provenance joins the sources of one role with commas.
        for name in (part for each in (*names, str(cache_dir())) for part in re.split(r", (?=/)", each)):
            if name.startswith(("http://", "https://")) and (url := urlsplit(name)).hostname not in LOOPBACK:
                host = hosts.setdefault(url.netloc.lower(), f"server-{len(hosts) + 1}")
                for lead in ("://", " at "):
                    replacements |= {lead + url.netloc: lead + host, lead + url.netloc.lower(): lead + host}
            elif (path := Path(name)).is_absolute() and path.name:
                if str(path) not in replacements:
                    namesakes[path.name] += 1  # two models of one name must still be told apart
                    count = namesakes[path.name]
                    replacements[str(path)] = path.name if count == 1 else f"folder-{count}/{path.name}"
                if len(path.parts) > 3:  # the files beside it, such as an export's, unless that is a folder like /tmp
                    replacements.setdefault(f"{path.parent}/", "")
        if (home := Path.home()).name:
            replacements[str(home)] = "~"
        return Redaction(replacements)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        def whole(text: str) -> str:
            start = r"(?<![\w.~/-])" if text.startswith("/") else ""
            return start + re.escape(text) + ("" if text.endswith("/") else r"(?![\w-])")

        return re.compile("|".join(map(whole, sorted(self.replacements, key=len, reverse=True))))

    def __call__(self, value: T) -> T:
        """Return a copy of a text, or of JSON, a result, a spec or an outline, with every text in it redacted."""
        return self._redacted(value)

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self.replacements[found[0]], value)
        if isinstance(value, dict):
            return {self._redacted(key): self._redacted(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._redacted(each) for each in value]
        if type(value) is tuple:
            return tuple(map(self._redacted, value))
        if isinstance(value, BaseModel):
            return value.model_copy(update={key: self._redacted(each) for key, each in value})
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{each.name: self._redacted(getattr(value, each.name)) for each in fields(value)})
        return value


def _names_in(value: Any, key: str = "") -> Iterator[str]:
    """Yield the paths, hub ids and URLs in a spec's fields."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _names_in(each, name)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _names_in(each, key)
    elif isinstance(value, str) and key in (*SOURCE_KEYS, "out"):
        yield value
    elif isinstance(value, str) and key == "encoding":
        yield from (part.rpartition("=")[0] for part in value.split(","))


def shared_provenance(run: Run) -> Json:
    """Return the provenance without the system's name, and without hashes that would confirm a guess at the data."""
    provenance = run.provenance
    inputs = {
        role: each if role == "model" else {"name": each["name"]}
        for role, each in provenance.get("inputs", {}).items()
        if role != "fine-tuned model"  # whose very name is such a hash
    }
    return {key: provenance[key] for key in SHARED_PROVENANCE if key in provenance} | {"inputs": inputs}
