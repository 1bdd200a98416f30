"""Find a source's labelled texts: its splits, the records of each, and the columns that hold the texts."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from prunelab.data import hub
from prunelab.data.folders import is_hidden
from prunelab.data.notes import NAMED_ROWS, BrokenRowError, Notes, listed, shown
from prunelab.data.questions.sources import is_file
from prunelab.data.splits import usual_name
from prunelab.data.tables import records as tables
from prunelab.data.tables.reader import RECORD_ENDINGS, file_records, line_records, refuse_bare_encoding
from prunelab.data.tables.records import Record, Tiers, ending_of, parse_json, plain, text_of, usual_roles
from prunelab.data.tables.separated import header_naming
from prunelab.errors import InputError
from prunelab.files import encoding_of, not_text, read_text, refuse_if_large
from prunelab.specs.tasks import Gold

ROLES = ("text", "second", "gold")
PAIRS = (
    *((stem + a, stem + b) for stem in ("sentence", "sent", "text", "question") for a, b in ("12", "ab")),
    ("premise", "hypothesis"),
    ("text", "textpair"),
    ("1string", "2string"),  # MRPC
    ("anchor", "positive"),
    *(("query", second) for second in ("passage", "document", "positive")),
    *(("question", second) for second in ("sentence", "passage", "context")),
)
TEXTS = ("text", "texts", "sentence", "sentences", "review", "reviewtext", "input", "inputtext", "article", "document")
OTHER_TEXTS = ("tweet", "comment", "commenttext", "content", "body", "message", "utterance", "dialogue", "passage")
ASKED = ("question", "query", "prompt")
SOURCES = ("source", "sourcetext", "src")  # beside a label, these rather say where a text is from
TARGETS = ("target", "targettext", "tgt", "output", "summary", "translation", "highlights")
TEXT_NAMES: dict[Gold, Tiers] = {
    "label": (TEXTS, OTHER_TEXTS + ASKED, SOURCES),
    "score": (TEXTS, OTHER_TEXTS + ASKED, SOURCES),
    "target": (TEXTS + SOURCES, OTHER_TEXTS + ASKED),
}
GOLD_NAMES: dict[Gold, Tiers] = {
    "label": (
        ("label", "labels", "gold", "goldlabel", "class", "sentiment", "category"),
        ("labeltext", "target", "intent", "topic", "emotion", "polarity", "isduplicate"),
        ("tags", "emotions", "categories", "topics", "quality"),  # the last is MRPC's
    ),
    "score": (
        ("score", "scores", "gold", "similarity", "similarityscore", "relatedness", "relatednessscore"),
        ("label", "labels", "rating", "relevance", "target"),
    ),
    "target": ((*TARGETS, "gold"), ("reference", "answer", "response", "completion", "abstract")),
}
CORPUS, QUERIES = "corpus.jsonl", "queries.jsonl"  # These are the files of a retrieval set in BEIR's layout.
COLA_ROW = re.compile(r"[\w-]+\t([01])\t[*?]*\t([^\t]+)")  # a source, the label, the source's mark, the sentence
COLA_BYTES = 1 << 20
HUB_ROWS = 100_000  # No more of a split are read, since a user cannot cut a hub set down as they can a file.
SHARD = re.compile(r"-\d+-of-\d+.*")
SplitReader = Callable[[Notes], list[Record]]


def split_readers(source: str, gold: Gold, encoding: str, chosen: Mapping[str, str]) -> dict[str, SplitReader]:
    """Return a function that reads each split of a source. The one split of a single file has no name."""
    path = Path(source)
    from_files = partial(_files_records, encoding=encoding, gold=gold, chosen=chosen)
    if path.is_dir() and (judged := _beir_splits(path)):
        return {split: partial(_beir_records, file, encoding=encoding) for split, file in judged.items()}
    if path.is_dir():
        splits = _folder_splits(path)
        refuse_bare_encoding(chain(*splits.values()), encoding, path)
        return {split: partial(from_files, files) for split, files in splits.items()}
    if is_file(source) or ending_of(path) in (*RECORD_ENDINGS, ".txt"):
        return {"": partial(from_files, [path])}
    name, _, config = source.partition(":")
    cached = hub.cached_splits(name, ["examples", config], partial(hub.load_splits, name, config or None))
    return {split: partial(_hub_records, table) for split, table in cached.items()}


def _folder_splits(folder: Path) -> dict[str, list[Path]]:
    """Return the files of each split, such as `dev.tsv` or the hub's `data/test-00000-of-00002.parquet`."""

    def matching(pattern: str, endings: Sequence[str]) -> dict[str, list[Path]]:
        splits: dict[str, list[Path]] = {}
        for file in sorted(folder.glob(pattern)):
            inside = file.relative_to(folder)
            is_lock = file.name.startswith("~$")  # Excel's, while the workbook is open
            if ending_of(file) in endings and file.is_file() and not is_lock and not any(map(is_hidden, inside.parts)):
                splits.setdefault(SHARD.sub("", inside.as_posix()), []).append(file)
        return splits

    beside = matching("*", RECORD_ENDINGS)
    text_files = matching("*", [".txt"])
    for splits in (beside, text_files, matching("*/*", RECORD_ENDINGS)):
        if any(map(usual_name, splits)):
            break
    else:
        splits = beside or text_files
        if len(splits) != 1:
            held = listed(list(splits), NAMED_ROWS) or "no table"
            raise InputError(f"{folder} holds {held}. Give one file, or name the splits like train.csv and test.csv.")
    for split, files in splits.items():
        if len(files) > 1:
            refuse_if_large(folder / split, sum(file.stat().st_size for file in files), tables.MAX_FILE_MIB)
    return splits


def _hub_records(table: Any, notes: Notes) -> list[Record]:
    """Return the records of a hub split, or an evenly spaced sample of a large one."""
    step = max(1, math.ceil(len(table) / HUB_ROWS))
    if step > 1:  # The sample is spread out, since a split may be sorted by class.
        notes.add(f"one row in {step:,} of its {len(table):,} is read")
    # It is read as Arrow, so that a column of images or sound beside the texts is not decoded.
    rows = table.with_format("arrow")[::step].to_pylist()
    return list(map(tables.unnested, tables.labelled_records(rows, hub.declared_classes(table), step)))


def _files_records(
    files: Sequence[Path], notes: Notes, encoding: str, gold: Gold, chosen: Mapping[str, str]
) -> list[Record]:
    records: list[Record] = []
    for path in files:
        rows = _cola_records(path, encoding) or _table_records(path, notes, encoding, gold, chosen)
        records += [replace(row, location=f"{path.name}, {row.location}") for row in rows] if len(files) > 1 else rows
        tables.refuse_if_many(notes.source, len(records))
    return records


def _table_records(path: Path, notes: Notes, encoding: str, gold: Gold, chosen: Mapping[str, str]) -> list[Record]:
    texts = set(map(plain, chosen.values())).union(*TEXT_NAMES[gold], *PAIRS)
    headers = [header_naming(texts.union(*GOLD_NAMES[gold]), 2)]  # No title has two known names.
    is_table = ending_of(path) in RECORD_ENDINGS or bool(chosen)
    if is_table:  # In a text file, a line that is just "text" or "review" is a text like any other.
        headers.append(header_naming(texts))
    if (records := file_records(path, encoding, headers, notes)) is not None:
        return records
    if is_table:
        raise InputError(
            f"{path}: found no header with a column of texts. "
            f"Add one such as text,{gold}, or name your own columns with --columns text=NAME,gold=NAME."
        )
    records = line_records(path, encoding, "text")
    if len(records) > 1 and all("\t" in line.strip() for line in tables.cells_in(records, ["text"])):
        raise InputError(
            f"Every line of {path} holds a tab, but there is no header that tells the text from its other columns. "
            "Add a first line that names them, such as text and label."
        )
    notes.add("each line is taken as a text")
    return records


def _cola_records(path: Path, encoding: str) -> list[Record]:
    """Read CoLA, the one set of GLUE whose files have no header. Return nothing for any other file."""
    if ending_of(path) != ".tsv" or not path.is_file() or path.stat().st_size > COLA_BYTES:
        return []
    lines = read_text(path, tables.MAX_FILE_MIB, encoding).strip().split("\n")
    rows = list(filter(None, map(COLA_ROW.fullmatch, lines)))
    if len(rows) < len(lines):
        return []
    return [Record(f"line {number}", [("label", row[1]), ("sentence", row[2])]) for number, row in enumerate(rows, 1)]


def _beir_splits(folder: Path) -> dict[str, Path]:
    """Return the file of relevance judgements of each split of a BEIR set, or nothing for any other folder."""
    if not all((folder / name).is_file() for name in (CORPUS, QUERIES)):
        return {}
    if not (splits := {f"qrels/{file.name}": file for file in sorted(folder.glob("qrels/*.tsv"))}):
        raise InputError(f"{folder} has no qrels/test.tsv to pair its texts. Add it, or give {folder / CORPUS} itself.")
    return splits


def _beir_records(qrels: Path, notes: Notes, encoding: str) -> list[Record]:
    """Return a record of a query and a passage for each judged pair of a BEIR set."""
    records = file_records(qrels, encoding, [header_naming({"queryid", "corpusid"}, 2)], notes)
    if records is None:
        raise InputError(f"{qrels} lacks the header query-id, corpus-id, score. Add it.")
    rows = [{plain(column): text_of(cell) for column, cell in record.pairs} for record in records]
    queries = _beir_texts(qrels.parent.parent / QUERIES, {row.get("queryid") for row in rows}, encoding)
    passages = _beir_texts(qrels.parent.parent / CORPUS, {row.get("corpusid") for row in rows}, encoding)
    # Most sets list only the relevant pairs, and equal scores give nothing to correlate with.
    is_graded = len({row.get("score") for row in rows}) > 1
    if not is_graded:
        notes.add("all pairs have the same relevance, so their scores are not used")
    missing = BrokenRowError(f"its ids name no text in {QUERIES} or {CORPUS}", "Add the text, or remove the row.")
    pairs = []
    for record, row in zip(records, rows, strict=True):
        query = queries.get(row.get("queryid", ""))
        passage = passages.get(row.get("corpusid", ""))
        cells = [("query", query), ("passage", passage), ("score", row.get("score") if is_graded else None)]
        pairs.append(Record(record.location, cells, missing if query is None or passage is None else None))
    return pairs


def _beir_texts(path: Path, wanted: Collection[str | None], encoding: str) -> dict[str, str]:
    """Return the wanted texts by their ids. The file is read line by line, since a corpus can take gigabytes."""
    texts, encoding = {}, encoding_of(path, encoding)
    try:
        with path.open(encoding=encoding) as file:
            for line in file:
                # A pair that needs a damaged line is set aside, with a note.
                with suppress(ValueError, KeyError, TypeError, BrokenRowError):
                    fields = parse_json(line.removeprefix("\ufeff"))
                    if (name := text_of(fields["_id"])) in wanted:
                        texts[name] = f"{text_of(fields.get('title'))} {text_of(fields['text'])}".strip()
    except UnicodeError as error:
        raise not_text(path, encoding) from error
    return texts


def roles_of(columns: Sequence[str], gold: Gold, chosen: Mapping[str, str], source: str) -> dict[str, str]:
    """Return the role of each column that has one. `chosen` is what --columns says."""
    roles = tables.chosen_roles(columns, chosen, source)
    if not chosen.keys() & {"text", "second"}:
        roles |= _pair_roles([column for column in columns if column not in roles], source)
    firsts = [[first for first, _ in PAIRS]] if "second" in chosen else []
    roles |= usual_roles(columns, roles, "text", [*TEXT_NAMES[gold], *firsts], source)
    if "text" not in roles.values():
        raise InputError(f"{source} has no text among its columns {shown(columns)}. Name it with --columns text=NAME.")
    return roles | usual_roles(columns, roles, "gold", GOLD_NAMES[gold], source)


def _pair_roles(columns: Sequence[str], source: str) -> dict[str, str]:
    pairs = list(filter(set(map(plain, columns)).issuperset, PAIRS))
    possible = [column for column in columns if pairs and plain(column) in set(TEXTS).union(*pairs)]
    if len(set(map(plain, possible))) > 2:
        raise InputError(f"{tables.ambiguity(source, possible, 'text')} For pairs, add second=NAME.")
    return {column: ROLES[pairs[0].index(plain(column))] for column in possible}
