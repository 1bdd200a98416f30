"""A transformers tokenizer in the terms of llama.cpp, which has its own code for each way of splitting text."""

import re
from collections.abc import Iterator
from typing import Any

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.tokenizer.serialised import all_tokens, model_tokens, tokenizer_json

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's kinds of token
SPACE = "▁"
# The only normalisers that llama.cpp's code for SentencePiece applies.
MARKS_SPACES = (
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
)
# The keys under which llama.cpp takes a token as the end of a reply. It has no list of such tokens. The last three
# are meant for filling in the middle of a text, and are used only by a model with more than three end tokens.
END_KEYS = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
ENDS_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>")
CONTROL_TEXT = (
    r"<[|｜].+[|｜]>"  # Such tokens are left out of a reply, even if the tokenizer does not call them special.
)
UNMERGED = -1e9  # the score of a token that no merge makes
ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2, DIGIT = "GPT-2's own", r"\p{N}"


def _by_letters(digits: str) -> str:
    return ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES


def _by_case(digits: str, endings: str) -> str:
    start, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{start}{upper}*{lower}+{endings}|{start}{upper}+{lower}*{endings}|"
    return words + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES


# llama.cpp's name, by the patterns that split a text and by whether a word that is a token skips the merges.
PRE_TOKENIZERS = {
    ((GPT2,), False): "gpt-2",
    ((DIGIT, GPT2), False): "smollm",
    ((_by_letters(DIGIT),), False): "qwen2",
    ((_by_letters(DIGIT + "{1,3}"),), True): "llama-bpe",
    ((_by_letters(DIGIT + "{1,3}"),), False): "dbrx",
    ((_by_case(DIGIT, ""),), True): "tekken",
    ((_by_case(DIGIT + "{1,3}", ENDINGS + "?"),), False): "gpt-4o",
}


def _stages(part: Json | None) -> Iterator[Json]:
    if part and part["type"] == "Sequence":
        for inner in part.get("pretokenizers") or part.get("normalizers") or []:
            yield from _stages(inner)
    elif part:
        yield part


def _patterns(stage: Json) -> list[str]:
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if stage["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [pattern]
    return [stage["type"]]


def pre_tokenizer_of(tokenizer: Any) -> str | None:
    """Return llama.cpp's name for how the tokenizer splits text, or None for SentencePiece's way.

    It follows from the rules and not from the tokens, so a cut vocabulary keeps it.
    """
    if tokenizer.is_fast and (description := tokenizer_json(tokenizer))["model"]["type"] == "BPE":
        model = description["model"]
        stages = list(_stages(description["pre_tokenizer"]))
        normalisers = list(_stages(description["normalizer"]))
        is_byte_level = any(stage["type"] == "ByteLevel" for stage in stages)
        if model["byte_fallback"] and all(normaliser in MARKS_SPACES for normaliser in normalisers):
            if all(stage["type"] == "Metaspace" or stage.get("pattern") == {"String": " "} for stage in stages):
                return None
        elif is_byte_level and all(normaliser["type"] == "NFC" for normaliser in normalisers):
            patterns = tuple(pattern for stage in stages for pattern in _patterns(stage))
            if name := PRE_TOKENIZERS.get((patterns, bool(model["ignore_merges"]))):
                return name
    raise InputError(
        "prunelab's own GGUF writer cannot hold this tokenizer: it splits text in another way than those of GPT-2, "
        "Llama, Mistral, Qwen, Phi, Gemma and Granite."
    )


def adds(tokenizer: Any, token: int | None, position: int) -> bool:
    """Return whether the tokenizer puts that token at that end of a text."""
    return token is not None and tokenizer("a")["input_ids"][position] == token


def add_tokenizer(writer: Any, model: LanguageModel, name: str) -> None:
    """Add the tokenizer, and the model's name, which llama.cpp's tokenizer also goes by."""
    tokenizer, size = model.tokenizer, embedding_rows(model)
    description, splitting = tokenizer_json(tokenizer), pre_tokenizer_of(tokenizer)
    known, merges = all_tokens(description), description["model"]["merges"]
    tokens = [known.get(token, f"[PAD{token}]") for token in range(size)]
    name = re.sub(r"(?i)(phi)-?3", r"\1 3", name)  # With that in the name, llama.cpp would look for Phi-3's tokens.
    writer.add_tokenizer_model("gpt2" if splitting else "llama")
    writer.add_tokenizer_pre(splitting or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(_kinds(description, size, is_byte_level=bool(splitting)))
    if splitting:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:  # llama.cpp joins the pair whose token scores highest, which is the one with the earliest merge.
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([scores.get(token, UNMERGED) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(SPACE))
        strips = any(added["rstrip"] for added in description["added_tokens"])
        if strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(tokens):
            name += " (phi3)"  # Only by this name does llama.cpp drop the space after a special token.
    writer.add_name(name)
    if any(stage["type"] == "NFC" for stage in _stages(description["normalizer"])):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    for stage in _stages(description["pre_tokenizer"]):
        if stage["type"] == "Metaspace":
            writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", stage["prepend_scheme"])
    _add_special_tokens(writer, model, size)
    if template := tokenizer.chat_template:
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)


def _kinds(description: Json, size: int, *, is_byte_level: bool) -> list[int]:
    merged = model_tokens(description["model"])
    kinds = {
        token: BYTE if not is_byte_level and re.fullmatch("<0x[0-9A-F]{2}>", text) else NORMAL
        for token, text in merged.items()
    }
    for added in description["added_tokens"]:
        if added["special"] or re.fullmatch(CONTROL_TEXT, added["content"]):
            is_unknown = added["content"] == description["model"]["unk_token"] and not is_byte_level
            kinds[added["id"]] = UNKNOWN if is_unknown else CONTROL
        elif SPACE not in added["content"] or added["id"] not in merged:  # Gemma's runs of spaces come from merges.
            kinds[added["id"]] = USER_DEFINED
    return [kinds.get(token, UNUSED) for token in range(size)]


def end_tokens(model: LanguageModel) -> list[int]:
    """Return every token at which transformers stops generating, and refuse more than a GGUF file can name."""
    stops = getattr(model.module.generation_config, "eos_token_id", None)
    named = [model.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
    ends = [token for token in dict.fromkeys(named) if token is not None and token < embedding_rows(model)]
    # The second key is for the end of a turn, and the end of a whole text is not that.
    ends[1:] = sorted(ends[1:], key=lambda token: model.tokenizer.convert_ids_to_tokens(token) in ENDS_OF_TEXT)
    if len(ends) > len(END_KEYS):
        raise InputError(
            f"The model has {len(ends)} end tokens, and a GGUF file can name {len(END_KEYS)}, so llama.cpp would write "
            "on past the others. Keep those that you need in eos_token_id of its generation_config.json."
        )
    return ends


def embedding_rows(model: LanguageModel) -> int:
    return len(model.module.get_input_embeddings().weight)


def _add_special_tokens(writer: Any, model: LanguageModel, size: int) -> None:
    tokenizer, ends = model.tokenizer, end_tokens(model)
    for key, token in zip(END_KEYS, ends, strict=False):
        writer.add_uint32(key, token)
    # Left out, it would be llama.cpp's default, which is an ordinary token.
    starts = (tokenizer.bos_token_id, getattr(model.module.config.get_text_config(), "bos_token_id", None), *ends)
    start = next((token for token in starts if token is not None and 0 <= token < size), None)
    others = {
        writer.add_bos_token_id: start,
        writer.add_unk_token_id: tokenizer.unk_token_id,
        writer.add_pad_token_id: tokenizer.pad_token_id,
    }
    for add, token in others.items():
        if token is not None and token < size:
            add(token)
    writer.add_add_bos_token(adds(tokenizer, tokenizer.bos_token_id, 0))
    writer.add_add_eos_token(adds(tokenizer, tokenizer.eos_token_id, -1))
