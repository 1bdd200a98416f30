"""A tokenizer as `tokenizers` describes it in tokenizer.json: reading it, and giving its tokens other ids."""

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any

from prunelab.files import Json


def tokenizer_json(tokenizer: Any) -> Json:
    """Return the tokenizer's JSON, without the padding and truncation that transformers leaves after each call."""
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}


def model_tokens(model: Json) -> dict[int, str]:
    """Return the subword model's tokens by id, in order. Added tokens may lie beyond them."""
    if isinstance(model["vocab"], list):
        return {index: token for index, (token, _) in enumerate(model["vocab"])}
    return dict(sorted((index, token) for token, index in model["vocab"].items()))


def all_tokens(description: Json) -> dict[int, str]:
    return model_tokens(description["model"]) | {added["id"]: added["content"] for added in description["added_tokens"]}


def cut_model(model: Json, new_ids: Mapping[int, int]) -> Json:
    """Return the subword model with only these tokens, and the merges among them. `new_ids` keeps their order."""
    if model["type"] == "Unigram":
        scored = [entry for index, entry in enumerate(model["vocab"]) if index in new_ids]
        return model | {"vocab": scored, "unk_id": new_ids.get(model["unk_id"])}
    vocab = {token: new_ids[index] for token, index in model["vocab"].items() if index in new_ids}
    if model["type"] == "WordPiece":
        return model | {"vocab": vocab}
    merges = [(a, b) for a, b in model["merges"] if a in vocab and b in vocab and merged(model, a, b) in vocab]
    return model | {"vocab": vocab, "merges": merges}


def merged(model: Json, left: str, right: str) -> str:
    return left + right[len(model["continuing_subword_prefix"] or "") :]


def inserted_ids(description: Json) -> set[int]:
    """Return the ids that the post-processor and the padding put around a text."""
    return {holder[key] for holder, key in _insertions(description)}


def with_model(description: Json, model: Json, new_ids: Mapping[int, int]) -> Json:
    """Return the same tokenizer around a cut subword model, with its special and added tokens renumbered."""
    changed: Json = copy.deepcopy(description | {"model": None}) | {"model": model}
    for holder, key in _insertions(changed):
        holder[key] = new_ids[holder[key]]
    for token in changed["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    return changed


def differences(expected: Json, actual: Json) -> list[str]:
    """Return the names of the parts in which two tokenizers differ."""
    return [part for part in expected if _comparable(part, expected[part]) != _comparable(part, actual.get(part))]


def _comparable(part: str, value: Any) -> Any:
    if part != "model":
        return value
    # Scores lose their last digit in each reading, and an affix that is not used is either null or empty.
    settings = {key: setting or None for key, setting in value.items() if key not in ("vocab", "merges")}
    return settings, model_tokens(value), [tuple(pair) for pair in value.get("merges", ())]


def _insertions(description: Json) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of each id that is inserted around a text."""
    if description.get("padding"):
        yield description["padding"], "pad_id"
    processors = [description.get("post_processor") or {}]
    while processors:
        processor = processors.pop()
        processors += processor.get("processors", [])
        yield from ((processor[role], 1) for role in ("cls", "sep") if role in processor)
        for special in processor.get("special_tokens", {}).values():
            yield from ((special["ids"], index) for index in range(len(special["ids"])))
