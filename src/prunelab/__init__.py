"""prunelab's public API. docs/reference/python.md describes it; every other module may change."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prunelab.api import load_pruned, open_run, run
    from prunelab.engine import follow, resume, start, stop, wait
    from prunelab.errors import InputError, RunError
    from prunelab.specs.load import load_spec

# onnxruntime reads this once, as it starts, and several libraries may be the first to import it. Its own
# `disable_telemetry_events` comes too late to stop the first event.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "InputError",
    "RunError",
    "follow",
    "load_pruned",
    "load_spec",
    "open_run",
    "resume",
    "run",
    "start",
    "stop",
    "wait",
]
_HOMES = ("prunelab.errors", "prunelab.specs.load", "prunelab.engine", "prunelab.api")


def __getattr__(name: str) -> Any:
    # The names are imported lazily, so that `import prunelab` and the command line start at once.
    if name not in __all__:
        raise AttributeError(f"module 'prunelab' has no attribute {name!r}")
    return next(getattr(module, name) for module in map(import_module, _HOMES) if hasattr(module, name))
