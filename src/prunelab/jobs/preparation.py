"""The login node's part of a Slurm run. runs/login.py starts it as a process."""

import sys
from collections.abc import Mapping
from pathlib import Path

from prunelab.errors import InputError, NotFetchedError, without_tokens
from prunelab.files import read_json, write_json
from prunelab.jobs.fetch import fetch
from prunelab.jobs.inspection import host_memory
from prunelab.jobs.team import takes_ranks
from prunelab.results.machine import Prepared
from prunelab.specs.jobs import Spec
from prunelab.specs.load import validate


def prepared(spec: Spec, pinned: Mapping[str, str]) -> Prepared:
    try:
        result = fetch(spec, pinned)
        caches, notes = sorted({item.cache for item in result.fetched if item.cache}), list(result.notes)
    except NotFetchedError as error:
        caches, notes = [], [without_tokens(f"The tasks will try to download what this node could not. {error}")]
    except InputError as error:
        return Prepared(refusal=without_tokens(str(error)))
    memory = None
    try:
        if not spec.slurm_memory:
            memory = host_memory(spec.model_copy(update={"revision": pinned.get("model", spec.revision)}))
    except Exception as error:  # A model that cannot be sized from its config may run all the same.
        cause = without_tokens(str(error)).partition("\n")[0].partition(". ")[0]
        notes.append(f"Memory cannot be estimated ({cause}). If the cluster's default is too low, give --slurm-memory.")
    return Prepared(caches=caches, memory=memory, takes_ranks=takes_ranks(spec, pinned), notes=notes)


if __name__ == "__main__":
    request = read_json(Path(sys.argv[1]))
    write_json(Path(sys.argv[2]), prepared(validate(request["spec"]), request["pinned"]).model_dump())
