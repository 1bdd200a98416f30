"""The files of a checkpoint that hold tokens or their ids, after its vocabulary was cut."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from prunelab.errors import RunError
from prunelab.files import Json, read_json
from prunelab.models.tokenizer.serialised import all_tokens, differences, model_tokens, tokenizer_json, with_model

# SentencePiece's, tiktoken's and Mistral's own formats. Some runtimes would prefer them to tokenizer.json.
STALE = re.compile(r".*\.(model(\.v\w+)?|spm|tiktoken)|tekken.*\.json")
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt")
CONFIGS = ("tokenizer_config.json", "processor_config.json", "preprocessor_config.json")
# A codebook's ids are those of an audio codec.
ID_KEY = re.compile(
    r"(?!codebook_)(.*_token_(id|ids|index)|pad(ding)?_idx|(bos|eos|pad|unk|mask)_index|(lang|task)_to_id)"
    r"|force_words_ids"
)
PAD_KEYS = ("pad_token_id", "pad_idx", "padding_idx", "pad_index")
RULE_KEYS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")


def renumbered(config: Json, new_ids: Mapping[int, int]) -> Json:
    """Return a config or generation config with its token ids mapped.

    None and negative ids stay. So does an id past the tokenizer, which is past the new one too; but as padding it
    becomes None, since an embedding refuses it. A rule against a token that is gone has nothing to do, and goes.
    """
    last = max(new_ids)

    def new_id(key: str, old: int) -> int | None:
        if old in new_ids:
            return int(new_ids[old])
        if key in RULE_KEYS or (old > last and key in PAD_KEYS):
            return None
        if old > last:
            return old
        raise ValueError(f"{key} names token {old}, which was removed")

    return _mapped(config, new_id, len(new_ids))


def named_ids(config: Json) -> set[int]:
    """Return the token ids in a config or generation config. Some may lie past the tokenizer."""
    named: set[int] = set()

    def note(key: str, old: int) -> int:
        named.add(old)
        return old

    _mapped(config, note, 0)
    return named


def _mapped(config: Json, new_id: Callable[[str, int], int | None], tokens: int) -> Json:
    def ids(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: ids(key, item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [ids(key, item) for item in value]
        return new_id(key, value) if type(value) is int and value >= 0 else value

    def entry(key: str, value: Any) -> Any:
        if value is None:
            return None
        if key == "forced_decoder_ids":
            return [[position, ids(key, token)] for position, token in value]
        if key == "sequence_bias":
            rules = [[ids(key, words), bias] for words, bias in (value.items() if isinstance(value, dict) else value)]
            return [rule for rule in rules if None not in rule[0]]
        if key in RULE_KEYS:
            return [rule for rule in ids(key, value) if None not in (rule if isinstance(rule, list) else [rule])]
        if ID_KEY.fullmatch(key):
            return ids(key, value)
        if isinstance(value, list):
            return [entry("", item) for item in value]
        # A part with fewer rows than there are tokens has a vocabulary of its own, of sounds or image patches.
        if isinstance(value, dict) and not (type(value.get("vocab_size")) is int and value["vocab_size"] < tokens):
            return _mapped(value, new_id, tokens)
        return value

    return {key: entry(str(key), value) for key, value in config.items()}


def stale_files(folder: Path) -> list[str]:
    """Return the names of the files that `write_tokenizer` removes, as it cannot rewrite them."""
    paths = [path for home in _tokenizer_folders(folder) for path in sorted(home.iterdir())]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file() and STALE.fullmatch(path.name)]


def write_tokenizer(tokenizer: Any, draft: Path) -> None:
    """Patch the copies of the source's files in `draft`, and check that they load as this tokenizer."""
    if not stale_files(draft) and not any((draft / name).exists() for name in VOCABULARIES):
        tokenizer.save_pretrained(draft)  # The source's tokenizer came from elsewhere.
    description = tokenizer_json(tokenizer)
    sources = {folder: tokenizer_json(type(tokenizer).from_pretrained(folder)) for folder in _tokenizer_folders(draft)}
    for name in stale_files(draft):
        (draft / name).unlink()
    for folder, source in sources.items():
        _patch(folder, source, description)
        if changed := differences(description, tokenizer_json(type(tokenizer).from_pretrained(folder))):
            raise RunError(
                f"The saved tokenizer loads with another {' and '.join(changed)} than the cut one has. "
                "Leave the vocabulary whole."
            )


def _tokenizer_folders(folder: Path) -> list[Path]:
    """Return the folder, and its subfolders that hold a copy of its tokenizer. Another one is not ours to change."""
    main = folder / "tokenizer.json"
    others = sorted(folder.glob("*/tokenizer.json")) if main.exists() else []
    return [folder, *(path.parent for path in others if path.read_bytes() == main.read_bytes())]


def _patch(folder: Path, source: Json, cut: Json) -> None:
    ids = {token: index for index, token in all_tokens(cut).items()}
    new_ids = {old: ids[token] for old, token in all_tokens(source).items() if token in ids}

    # A class may replace parts of the stored pipeline, but other runtimes read it as it is.
    stored = read_json(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else source
    settings = stored["model"] if stored["model"].get("type") == cut["model"]["type"] else cut["model"]
    model = settings | {key: cut["model"][key] for key in ("vocab", "merges", "unk_id") if key in cut["model"]}
    added = {entry["content"]: entry for entry in [*cut["added_tokens"], *stored["added_tokens"]]}
    renumbered_added = [added[token] | {"id": ids[token]} for token in sorted(added, key=ids.__getitem__)]
    patched = with_model(stored | {"added_tokens": []}, model, new_ids) | {"added_tokens": renumbered_added}
    _write(folder / "tokenizer.json", patched, indent=None)

    tokens = model_tokens(model)
    if (path := folder / "vocab.json").exists():
        _write(path, {token: index for index, token in tokens.items()}, indent=None)
    if (path := folder / "vocab.txt").exists():
        path.write_bytes("".join(f"{token}\n" for token in tokens.values()).encode())
    if (path := folder / "merges.txt").exists():
        merges = "".join(f"{first} {second}\n" for first, second in model.get("merges", ()))
        path.write_bytes(f"#version: 0.2\n{merges}".encode())
    if (path := folder / "added_tokens.json").exists():
        _write(path, {token: ids[token] for token in read_json(path) if token in ids})
    for path in (folder / name for name in CONFIGS if (folder / name).exists()):
        config = renumbered(before := read_json(path), new_ids)
        if decoder := config.get("added_tokens_decoder"):
            config["added_tokens_decoder"] = {str(ids[entry["content"]]): entry for entry in decoder.values()}
        if config != before:
            _write(path, config)


def _write(path: Path, value: Json, indent: int | None = 2) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, indent=indent) + "\n", encoding="utf-8")
