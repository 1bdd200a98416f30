"""Texts on which llama.cpp's tokenizer is compared with the model's own. All of them are model-written."""

from prunelab.exports.gguf.tokenizer import embedding_rows
from prunelab.models.kinds.language import LanguageModel

SCRIPTS = {
    "Latin": "Don't prune  2,048 weights in 1987:\n\tthe café's naïve façade stays.",
    "Cyrillic": "Эта модель стала меньше и быстрее.",
    "Greek": "Το μοντέλο έγινε μικρότερο.",
    "Arabic": "أصبح النموذج أصغر وأسرع.",
    "Devanagari": "यह मॉडल छोटा और तेज है।",
    "Thai": "โมเดลนี้เล็กลงและเร็วขึ้น",
    "Han": "这个模型更小，也更快。",
}
# For the normalisers that a file may have: NFC, and SentencePiece's marking of spaces.
NORMALISED = {
    "text that is not in Unicode's NFC": "cafe\u0301 and 5 \u212b",
    "spaces at the ends of a text": "  so it goes  ",
}


def sample_texts(model: LanguageModel) -> dict[str, str]:
    """Return each text by the words that describe it to a user."""
    tokenizer, texts = model.tokenizer, SCRIPTS | NORMALISED
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": SCRIPTS["Latin"]}]
        texts["the chat template"] = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    rows = embedding_rows(model)
    added = [token for number, token in sorted(tokenizer.added_tokens_decoder.items()) if number < rows]
    for name, is_special in (("special tokens", True), ("added words", False)):
        # A token may swallow the spaces beside it, or count only as a whole word.
        if tokens := [token.content for token in added if token.special == is_special]:
            texts[f"text around {name}"] = "\n".join(f"{each}one {each} two{each}three{each}" for each in tokens)
    return texts
