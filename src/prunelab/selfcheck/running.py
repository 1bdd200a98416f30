"""Running one check on the CPU and on a device. A failure is its result, and is never raised."""

import asyncio
import io
import re
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

import numpy as np

from prunelab import api, engine
from prunelab.errors import RunError, without_tokens
from prunelab.files import Json
from prunelab.results.machine import CheckResult
from prunelab.selfcheck.checks import Check
from prunelab.selfcheck.models import Models
from prunelab.specs.load import load_spec


def run_check(check: Check, models: Models, device: str | None) -> CheckResult:
    """Compare a job's figures on `device` with the CPU's. Without a `device`, only show that it runs on the CPU."""
    start, difference, error = time.time(), None, None
    with redirect_stderr(io.StringIO()) as printed:
        try:
            expected = _figures(check, models, "cpu")
            difference = _difference(_figures(check, models, device), expected) if device else None
        except Exception as failure:  # The later checks may still tell something.
            logs = [path for path in models.folder.glob("runs/*/worker.log") if path.stat().st_mtime >= start]
            traces = [traceback.format_exc(), *(path.read_text(encoding="utf-8") for path in logs), printed.getvalue()]
            cause = str(failure).partition("\n")[0] or type(failure).__name__
            error = without_tokens(cause) + _place_in("".join(traces))
    return CheckResult(
        name=check.name,
        passed=error is None and (difference or 0) <= check.allowed,
        difference=difference,
        allowed=check.allowed,
        error=error,
        seconds=round(time.time() - start, 1),
    )


def _place_in(trace: str) -> str:
    places = re.findall(r'File ".*/prunelab/(.*?\.py)", line (\d+)', trace)
    return " (at {}:{})".format(*places[-1]) if places else ""


def _figures(check: Check, models: Models, device: str) -> Sequence[Any]:
    source, runs = getattr(models, check.spec["model"]), models.folder / "runs"
    exports = check.spec["kind"] in ("prune", "finetune") and "quantise" not in check.spec  # That would need an extra.
    out = {"out": tempfile.mkdtemp(dir=models.folder)} if exports else {}
    text = {"perplexity": getattr(models, check.spec["perplexity"])} if "perplexity" in check.spec else {}
    spec = load_spec(check.spec | {"model": source, "device": device} | out | text)

    async def in_the_background() -> Json:
        return await engine.wait(await engine.start(spec, runs_dir=runs))

    result = asyncio.run(in_the_background()) if check.detached else api.run(spec, runs_dir=runs)
    if result["status"] != "done":
        raise RunError(result["error"] or f"The run was {result['status']}.")
    return check.figures(result)


def _difference(got: Sequence[Any], expected: Sequence[Any]) -> float:
    if isinstance(expected[0], str):
        return float(np.mean([a != b for a, b in zip(got, expected, strict=True)]))
    if not np.isfinite(got).all():
        raise RunError("Its figures are not finite.")
    return float(np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected))
