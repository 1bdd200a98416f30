"""Read a retrieval set in BEIR's layout as pairs of a query and a passage."""

from collections.abc import Collection
from pathlib import Path

from prunelab.data.notes import BrokenRowError, Notes
from prunelab.data.tables.fields import file_records
from prunelab.data.tables.records import Record, parse_json, plain, text_of
from prunelab.errors import InputError
from prunelab.files import encoding_of, not_text

CORPUS, QUERIES = "corpus.jsonl", "queries.jsonl"


def beir_splits(folder: Path) -> dict[str, Path]:
    """Return the file of relevance judgements of each split, or nothing if the folder has another layout."""
    if not all((folder / name).is_file() for name in (CORPUS, QUERIES)):
        return {}
    if not (splits := {f"qrels/{each.name}": each for each in sorted(folder.glob("qrels/*.tsv"))}):
        raise InputError(f"{folder} has no qrels/test.tsv to pair its texts. Add it, or give {folder / CORPUS} itself.")
    return splits


def beir_records(qrels: Path, notes: Notes, encoding: str) -> list[Record]:
    """Return a record for each judged pair."""
    records = file_records(qrels, encoding, [lambda row: {"queryid", "corpusid"} <= set(map(plain, row))], notes)
    if records is None:
        raise InputError(f"{qrels} lacks the header query-id, corpus-id, score. Add it.")
    rows = {each.row: {plain(column): text_of(cell) for column, cell in each.pairs} for each in records}
    queries, passages = (
        _texts(qrels.parent.parent / name, {row.get(column) for row in rows.values()}, encoding)
        for name, column in ((QUERIES, "queryid"), (CORPUS, "corpusid"))
    )
    # Most sets list only the relevant pairs, and equal scores give nothing to correlate with.
    is_graded = len({row.get("score") for row in rows.values()}) > 1
    if not is_graded:
        notes.add("all pairs have the same relevance, so their scores are not used")
    missing = BrokenRowError(f"its ids name no text in {QUERIES} or {CORPUS}", "Add the text, or remove the row.")
    return [
        Record(
            place,
            [
                ("query", query := queries.get(row.get("queryid", ""))),
                ("passage", passage := passages.get(row.get("corpusid", ""))),
                ("score", row.get("score") if is_graded else None),
            ],
            missing if query is None or passage is None else None,
        )
        for place, row in rows.items()
    ]


def _texts(path: Path, wanted: Collection[str | None], encoding: str) -> dict[str, str]:
    """Return the wanted texts by their ids. The file is read line by line, since a corpus can take gigabytes."""
    texts, encoding = {}, encoding_of(path, encoding)
    try:
        with path.open(encoding=encoding) as file:
            for line in file:
                try:
                    fields = parse_json(line.removeprefix("\ufeff"))
                    if (name := text_of(fields["_id"])) in wanted:
                        texts[name] = f"{text_of(fields.get('title'))} {text_of(fields['text'])}".strip()
                except (ValueError, KeyError, TypeError, BrokenRowError):
                    continue  # a pair that needs this line is set aside, with a note
    except UnicodeError as error:
        raise not_text(path, encoding) from error
    return texts
