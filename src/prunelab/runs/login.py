"""Before a run goes to Slurm, the login node fetches for it and sizes it. That needs torch, and so a process apart."""

import subprocess
import sys
import tempfile
from pathlib import Path

from prunelab.errors import InputError, without_tokens
from prunelab.files import read_json, write_json
from prunelab.results.machine import Prepared
from prunelab.runs.folder import Run
from prunelab.specs.jobs import Spec
from prunelab.specs.load import spec_fields

PREPARING = ["-m", "prunelab.jobs.preparation"]


def prepare(spec: Spec, resumed: Run | None = None) -> Prepared:
    """Fetch for a Slurm run. Only bad input is refused, since the nodes may manage what the login node cannot."""
    if not spec.slurm:
        return Prepared()
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "request.json"), Path(folder, "reply.json")
        write_json(request, {"spec": spec_fields(spec), "pinned": resumed.pinned if resumed else {}})
        done = subprocess.run(
            [sys.executable, "-P", *PREPARING, request, reply],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if not reply.exists():
            cause = "it was killed" if done.returncode < 0 else done.stderr.strip().rpartition("\n")[2]
            note = (
                f"Fetching failed on this node ({without_tokens(cause)}), so the tasks need the internet and get "
                "the cluster's default memory. See `prunelab fetch` and --slurm-memory."
            )
            return Prepared(notes=[note])
        prepared = Prepared.model_validate(read_json(reply))
    if prepared.refusal and not resumed:
        raise InputError(prepared.refusal)
    # A run that has only its export left to publish no longer needs its inputs.
    return Prepared(notes=[prepared.refusal]) if prepared.refusal else prepared
