"""Loading a checkpoint's tokenizer, and making sure that it splits text as the model learnt it."""

from typing import Any

from prunelab.errors import InputError
from prunelab.models.loading import loading
from prunelab.models.source import Source
from prunelab.models.stored import as_stock

SAMPLE = "this is a test of it"
BYTE_LEVEL_SPACE = "Ġ"


def load_tokenizer(source: Source) -> Any:
    from transformers import PreTrainedTokenizerFast

    with loading(source), as_stock(source, weights=False) as stock:
        tokenizer = stock.load_part("AutoTokenizer")
        if not _round_trips(tokenizer) and (stock.path / "tokenizer.json").exists():
            # A family's class takes only the vocabulary from tokenizer.json, and applies its own rules to it. Some
            # checkpoints name a class whose rules do not fit, as DeepSeek's distilled Llamas do.
            as_stored = PreTrainedTokenizerFast.from_pretrained(stock.path)
            if _round_trips(as_stored):
                tokenizer = as_stored
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{source.name} has no tokenizer files. Save the tokenizer into the same folder.")
    if _loses_byte_level_spaces(tokenizer):
        raise InputError(
            f"The tokenizer of {source.name} does not round-trip: it reads {SAMPLE!r} as {_read_back(tokenizer)!r}. "
            f"Its vocabulary is byte-level, which {type(tokenizer).__name__} does not expect. Correct tokenizer_class "
            "in tokenizer_config.json, or add the model's own tokenizer.json."
        )
    return tokenizer


def _read_back(tokenizer: Any) -> str:
    return tokenizer.decode(tokenizer(SAMPLE, add_special_tokens=False)["input_ids"])


def _round_trips(tokenizer: Any) -> bool:
    return _read_back(tokenizer).strip() == SAMPLE


def _loses_byte_level_spaces(tokenizer: Any) -> bool:
    # Other tokenizers may fail to round-trip by design, as one does that knows no English or drops all spaces.
    if _round_trips(tokenizer) or any(BYTE_LEVEL_SPACE in token for token in tokenizer.tokenize(SAMPLE)):
        return False
    return any(token.startswith(BYTE_LEVEL_SPACE) and len(token) > 1 for token in tokenizer.get_vocab())
