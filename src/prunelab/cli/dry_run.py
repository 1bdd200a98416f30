"""`--dry-run`: check a spec as its run would, and show it with the size of the work and a probe's first items."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from prunelab.cli.output import say, show_json, show_line
from prunelab.data.questions.probe import load_sources, settings_of
from prunelab.data.questions.reading import Question
from prunelab.data.questions.sources import source_names
from prunelab.errors import NotFetchedError
from prunelab.evaluate.questions.items import items_of
from prunelab.files import Json, did_you_mean
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.report.text import binary_size, plural, printable, rough_duration, truncated
from prunelab.results.machine import Footprint
from prunelab.runs.destination import destination_for
from prunelab.specs.jobs import ProbeSpec, PruneSpec, ShrinkSpec, Spec, StudySpec, cell_count
from prunelab.specs.load import to_toml
from prunelab.specs.sources import MODEL_KEYS
from prunelab.specs.values import names_in

SHOWN_ITEMS, SHOWN_ANSWERS = 3, 5  # of a source, and of a question
PASSAGE_CHARACTERS, TEXT_CHARACTERS = 160, 400
WORK_WORDS = {
    "cells": "to compute",
    "candidates": "candidates to search",
    "proxy_images_at_most": "images to score at most",
    "calibration_tokens_at_most": "tokens to calibrate on at most",
}


@dataclass
class Preview:
    counts: list[Json] = field(default_factory=list)  # for each source, suite and language
    items: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def show_dry_runs(specs: Sequence[Spec], root: Path, *, as_json: bool) -> None:
    checked = [_check(spec, root) for spec in specs]
    if as_json:
        documents = []
        for spec, (model_checked, footprint) in zip(specs, checked, strict=True):
            data = asdict(_preview(spec)) if isinstance(spec, ProbeSpec) else {}
            data |= {"footprint": footprint.model_dump()} if footprint else {}
            documents.append({"spec": spec.model_dump(), "work": _work(spec), **data, "model_checked": model_checked})
        return show_json(documents if len(specs) > 1 else documents[0])
    for number, (spec, (_, footprint)) in enumerate(zip(specs, checked, strict=True), 1):
        if len(specs) > 1:
            print(f"\n# Run {number} of {len(specs)}")
        show_line(to_toml(spec))
        print("# Work: " + ", ".join(f"{count:,} {WORK_WORDS[name]}" for name, count in _work(spec).items()))
        for line in _footprint_lines(footprint, spec) if footprint else ():
            print(f"# {line}")
        if isinstance(spec, ProbeSpec):
            encoding = sys.stdout.encoding or "utf-8"  # It may lack the data's script.
            for line in _preview_lines(_preview(spec)):
                # As comments, the lines leave the spec above them valid TOML.
                comment = "# " + printable(line).replace("\n", " ") if line else "#"
                print(comment.encode(encoding, "backslashreplace").decode(encoding))


def _footprint_lines(footprint: Footprint, spec: Spec) -> Iterator[str]:
    place = "streamed from disk" if footprint.streamed else "held in memory"
    on_card = f", and {binary_size(footprint.device_bytes)} on the card" if footprint.device_bytes else ""
    yield f"Memory: about {binary_size(footprint.host_bytes)} on the host{on_card}, with the model {place}"
    download = f", and {binary_size(footprint.download_bytes)} to download" if footprint.download_bytes else ""
    yield f"Disk: about {binary_size(footprint.disk_bytes)}{download}"
    what = "for each candidate that is built in full" if isinstance(spec, ShrinkSpec) else "for the steps"
    yield f"Time: about {rough_duration(footprint.seconds)} {what}, on {footprint.device} alone"


def _check(spec: Spec, runs: Path) -> tuple[bool, Footprint | None]:
    """Return whether the model's config could be read, and what the job takes. The hub may be out of reach."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from prunelab.jobs.preflight import check_spec, checked_footprint

    if destination := destination_for(spec, "dry-run"):
        destination.check_contents()
    try:
        rules = check_spec(spec, downloads_data=False)
    except NotFetchedError as error:
        if any(_is_mistyped_folder(name) for key in MODEL_KEYS for name in names_in(getattr(spec, key, None))):
            raise
        say(f"The model was not checked. {error}", "yellow")
        return False, None
    return True, checked_footprint(spec, rules, runs)


def _is_mistyped_folder(name: str) -> bool:
    """Return whether a name that is not there reads more like a path than like a hub id, which is OWNER/NAME."""
    owner, slash, _ = name.partition("/")
    return not Path(name).exists() and (not slash or Path(owner).is_dir() or bool(did_you_mean(name)))


def _work(spec: Spec) -> Json:
    work = {"cells": cell_count(spec)}
    if isinstance(spec, StudySpec):
        candidates = work["cells"] * spec.population * (spec.iterations + 1)
        work |= {"candidates": candidates, "proxy_images_at_most": candidates * spec.proxy_size}
    elif (isinstance(spec, ProbeSpec) and not spec.pruned) or (isinstance(spec, PruneSpec) and not spec.data):
        work["calibration_tokens_at_most"] = spec.calibration_samples * (spec.window or 2048)
    return work


def _preview(spec: ProbeSpec) -> Preview:
    """Read the first items of each source, with no download. Data that the run would refuse is refused here too."""
    preview = Preview()
    data = load_sources(spec.data, replace(settings_of(spec), download=False))
    for name in data.not_cached:
        preview.notes.append(f"{name}: not shown, since it is not cached and a dry run downloads nothing.")
    preview.notes += data.notes
    every_prompt = {"prompts": data.prompts, "tools": data.tool_prompts}
    for name in dict.fromkeys([*source_names(spec.data), *(row.source for row in (*data.prompts, *data.tool_prompts))]):
        for group in data.questions:
            if questions := [question for question in group.questions if question.source == name]:
                facts: Json = {"source": name, "suite": group.suite, "language": group.language}
                preview.counts.append(facts | {"count": len(questions)})
                asked = zip(questions, items_of(questions[:SHOWN_ITEMS], group, spec.seed), strict=False)
                preview.items += [facts | _question_fields(question, item.options) for question, item in asked]
        for suite, rows in every_prompt.items():
            if prompts := [prompt for prompt in rows if prompt.source == name]:
                facts = {"source": name, "suite": suite, "language": None}
                preview.counts.append(facts | {"count": len(prompts)})
                preview.items += [
                    facts | {"id": row.id, "messages": list(row.messages)} for row in prompts[:SHOWN_ITEMS]
                ]
    return preview


def _question_fields(question: Question, offered: tuple[str, ...]) -> Json:
    # A question's own options keep the file's order, so that they can be checked against it.
    has_options = bool(set(question.options) - set(question.answers))
    gold = () if question.answers[0] in question.options else question.answers[:1]
    return {
        "id": question.id,
        "question": question.question,
        "answers": list(question.answers),
        "options": [*gold, *question.options] if has_options else list(offered),
        "options_drawn": not has_options,
        "passage": truncated(question.passage, PASSAGE_CHARACTERS),
    }


def _preview_lines(preview: Preview) -> Iterator[str]:
    for group in preview.counts:
        count = plural(group["count"], "prompt" if group["suite"] in ("prompts", "tools") else "question")
        language = "not stated" if group["language"] == UNKNOWN_LANGUAGE else group["language"]
        yield ""
        yield f"{group['source']}: {count}, suite {group['suite']}" + (f", language {language}" if language else "")
        for item in preview.items:
            if all(item[key] == group[key] for key in ("source", "suite", "language")):
                yield f"  id {truncated(item['id'], PASSAGE_CHARACTERS)}"
                yield from (f"    {label + ':':<11}{text}" for label, text in _labelled_texts(item))
    if preview.notes:
        yield ""
    yield from (f"Note: {note}" for note in preview.notes)


def _labelled_texts(item: Json) -> Iterator[tuple[str, str]]:
    if "messages" in item:
        yield from ((message["role"], _quoted(message["content"])) for message in item["messages"])
        return
    if item["passage"]:
        yield "passage", _quoted(item["passage"])
    yield "question", _quoted(item["question"])
    more = len(item["answers"]) - SHOWN_ANSWERS
    yield "gold", _quoted(*item["answers"][:SHOWN_ANSWERS]) + (f" and {more} more" if more > 0 else "")
    if item["options"]:
        yield "options", _quoted(*item["options"]) + (" (the wrong ones are drawn)" if item["options_drawn"] else "")


def _quoted(*texts: str) -> str:
    return ", ".join(json.dumps(truncated(text, TEXT_CHARACTERS), ensure_ascii=False) for text in texts)
