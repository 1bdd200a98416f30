"""A report or a card is meant for sharing, so it names files without their folders and servers without their hosts."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel

from prunelab.files import Json, cache_dir, encodings_by_name
from prunelab.runs.folder import Run
from prunelab.specs.jobs import Spec
from prunelab.specs.sources import SOURCE_KEYS

LOOPBACK = ("localhost", "127.0.0.1", "::1")
SHARED_PROVENANCE = (
    *("device", "versions", "seed", "python", "dtype", "sizes", "memory_estimate"),
    *("prompts", "thinking", "chat_template"),
)


class Redaction:
    """A replacer of the paths and hosts that some runs used. Any other path, in a prompt or a reply, stays as it is."""

    def __init__(self, names: Iterable[str]) -> None:
        self.replacements = _replacements(names)
        self.pattern = re.compile("|".join(map(_whole_name, sorted(self.replacements, key=len, reverse=True))))

    @staticmethod
    def of(*runs: Run) -> "Redaction":
        names = [name for run in runs for name in (*_names_in(run.spec.model_dump()), str(run.path))]
        names += [source["name"] for run in runs for source in run.provenance.get("inputs", {}).values()]
        return Redaction([*names, *(str(run.path.parent) for run in runs)])

    @staticmethod
    def of_spec(spec: Spec) -> "Redaction":
        return Redaction(_names_in(spec.model_dump()))

    def __call__(self, value: Any) -> Any:
        """Return a copy of a text, or of JSON, a result or a spec, with every text in it redacted."""
        if isinstance(value, str):
            return self.pattern.sub(lambda match: self.replacements[match[0]], value)
        if isinstance(value, dict):
            return {self(key): self(inner) for key, inner in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if isinstance(value, BaseModel):
            return value.model_copy(update={key: self(inner) for key, inner in value})
        return value


def _replacements(names: Iterable[str]) -> dict[str, str]:
    replacements = dict[str, str]()
    hosts = dict[str, str]()
    namesakes = Counter[str]()
    # Provenance joins the sources of one role with commas.
    for name in (part for joined in (*names, str(cache_dir())) for part in re.split(r", (?=/)", joined)):
        if name.startswith(("http://", "https://")) and (url := urlsplit(name)).hostname not in LOOPBACK:
            host = hosts.setdefault(url.netloc.lower(), f"server-{len(hosts) + 1}")
            for prefix in ("://", " at "):
                replacements |= {prefix + url.netloc: prefix + host, prefix + url.netloc.lower(): prefix + host}
        elif (path := Path(name)).is_absolute() and path.name:
            if str(path) not in replacements:
                namesakes[path.name] += 1  # Two models of one name must still be told apart.
                count = namesakes[path.name]
                replacements[str(path)] = path.name if count == 1 else f"folder-{count}/{path.name}"
            if len(path.parts) > 3:  # This covers the files beside it, unless its folder is one like /tmp.
                replacements.setdefault(f"{path.parent}/", "")
    if (home := Path.home()).name:
        replacements[str(home)] = "~"
    return replacements


def _whole_name(name: str) -> str:
    """Return a pattern for a name that does not match it inside a longer one."""
    start = r"(?<![\w.~/-])" if name.startswith("/") else ""
    return start + re.escape(name) + ("" if name.endswith("/") else r"(?![\w-])")


def _names_in(value: Any, key: str = "") -> Iterator[str]:
    """Yield the paths, hub ids and URLs in a spec's fields."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _names_in(inner, name)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _names_in(inner, key)
    elif isinstance(value, str) and key in (*SOURCE_KEYS, "out"):
        yield value
    elif isinstance(value, str) and key == "encoding":
        yield from encodings_by_name(value)


def shared_provenance(run: Run) -> Json:
    """Return the provenance without the system's name, and without hashes that would confirm a guess at the data."""
    provenance = run.provenance
    inputs = {
        role: source if role == "model" else {"name": source["name"]}
        for role, source in provenance.get("inputs", {}).items()
        if role != "fine-tuned model"  # Its very name is such a hash.
    }
    return {key: provenance[key] for key in SHARED_PROVENANCE if key in provenance} | {"inputs": inputs}
