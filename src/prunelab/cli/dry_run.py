"""`--dry-run`: check a spec as its run would, and show it with the size of the work."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from prunelab.cli.output import say, show_json
from prunelab.errors import NotFetchedError
from prunelab.files import Json, did_you_mean
from prunelab.report.text import printable
from prunelab.runs.destination import Destination
from prunelab.runs.single_file import SingleFile
from prunelab.specs.jobs import ProbeSpec, PruneSpec, Spec, StudySpec, cell_count
from prunelab.specs.load import to_toml
from prunelab.specs.sources import MODEL_KEYS, names_in

WORK_WORDS = {
    "cells": "to compute",
    "candidates": "candidates to search",
    "proxy_images_at_most": "images to score at most",
    "calibration_tokens_at_most": "tokens to calibrate on at most",
}


def show_dry_runs(specs: Sequence[Spec], *, as_json: bool) -> None:
    checked = [_check(spec) for spec in specs]
    if as_json:
        documents = [_document(spec) | {"model_checked": each} for spec, each in zip(specs, checked, strict=True)]
        return show_json(documents if len(specs) > 1 else documents[0])
    for number, spec in enumerate(specs, 1):
        if len(specs) > 1:
            print(f"\n# Run {number} of {len(specs)}")
        _show(spec)


def _check(spec: Spec) -> bool:
    """Return whether the model's config could be read. A dry run is also made where the hub cannot be reached."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from prunelab.jobs.preflight import check_spec

    if out := getattr(spec, "out", None):
        kind = SingleFile if getattr(spec, "file_format", None) else Destination
        kind(Path(out), "dry-run", getattr(spec, "overwrite", False)).check_contents()
    try:
        check_spec(spec, downloads_data=False)
    except NotFetchedError as error:
        if any(_is_mistyped_folder(name) for key in MODEL_KEYS for name in names_in(getattr(spec, key, None))):
            raise
        say(f"The model was not checked. {error}", "yellow")
        return False
    return True


def _is_mistyped_folder(name: str) -> bool:
    """Whether a name that is not there reads more like a path than like a hub id, which is OWNER/NAME."""
    owner, slash, _ = name.partition("/")
    return not Path(name).exists() and (not slash or Path(owner).is_dir() or bool(did_you_mean(name)))


def _document(spec: Spec) -> Json:
    from prunelab.cli.preview import preview  # here, so that no other command loads the readers

    data = asdict(preview(spec)) if isinstance(spec, ProbeSpec) else {}
    return {"spec": spec.model_dump(), "work": _work(spec)} | data


def _show(spec: Spec) -> None:
    from prunelab.cli.preview import as_comments, preview

    print(printable(to_toml(spec)))
    print("# Work: " + ", ".join(f"{count:,} {WORK_WORDS[name]}" for name, count in _work(spec).items()))
    if isinstance(spec, ProbeSpec):
        encoding = sys.stdout.encoding or "utf-8"  # which may lack the data's script
        print(as_comments(preview(spec)).encode(encoding, "backslashreplace").decode(encoding))


def _work(spec: Spec) -> Json:
    work = {"cells": cell_count(spec)}
    if isinstance(spec, StudySpec):
        candidates = work["cells"] * spec.population * (spec.iterations + 1)
        work |= {"candidates": candidates, "proxy_images_at_most": candidates * spec.proxy_size}
    elif isinstance(spec, ProbeSpec | PruneSpec) and not (spec.pruned if isinstance(spec, ProbeSpec) else spec.data):
        work["calibration_tokens_at_most"] = spec.calibration_samples * (spec.window or 2048)
    return work
