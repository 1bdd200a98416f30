"""Small tokenizers with each family's own rules, trained on text in seven scripts."""

import json
from functools import cache

import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.exports.gguf.runtime import SCRIPTS
from prunelab.selfcheck.models import TEMPLATE

SIZE = 900
# Model-written. None of it is trained on, and it has letters that the training text lacks.
TEXTS = [
    "I'LL say it's 1234567 o'clock  —\r\n\n   twice/thrice, CamelCase!",
    "Новая модель читает быстрее: 12 страниц.",
    "Το νέο μοντέλο διαβάζει 345 σελίδες.",
    "النموذج الجديد يقرأ ٣٤٥ صفحة.",
    "नया मॉडल तेजी से पढ़ता है।",
    "โมเดลใหม่อ่านได้เร็วขึ้น 🙂",
    "新模型读得更快，共 2026 页。",
]
SPECIAL = ["<unk>", "<s>", "</s>"]
# As the tokenizer.json of Llama 3 and of Mistral NeMo have them.
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@cache
def _trained(is_byte_level):
    """Across digits and apostrophes, so that a wrong way of splitting would give other tokens."""
    tokenizer = Tokenizer(models.BPE())
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(" ", "merged_with_next")
    tokenizer.pre_tokenizer = (
        pre_tokenizers.Sequence([words, splitter]) if is_byte_level else pre_tokenizers.Metaspace()
    )
    special = SPECIAL + ([] if is_byte_level else [f"<0x{byte:02X}>" for byte in range(256)])
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    extra = [*SCRIPTS.values(), "it's 1234567 12 345 2026 CamelCase /thrice"]
    tokenizer.train_from_iterator([BUILT_IN_TEXT.read_text(encoding="utf-8"), *extra * 20], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def _all_merges(vocab):
    """As transformers converts SentencePiece: every way to make each token, in the tokens' order."""
    splits = ((token[:at], token[at:]) for token in sorted(vocab, key=vocab.get) for at in range(1, len(token)))
    return [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]


def _byte_level(first, use_regex, ignore_merges=False):
    vocab, merges = _trained(True)
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, last])
    if ignore_merges:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def tokenizer(kind):
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    if kind in ("llama-3", "tekken"):
        made = _byte_level(
            pre_tokenizers.Split(Regex(LLAMA_3 if kind == "llama-3" else TEKKEN), "isolated"), False, True
        )
    elif kind == "digits":
        made = _byte_level(pre_tokenizers.Digits(individual_digits=True), True)
    elif kind in ("Qwen2", "GPT2"):
        made = getattr(transformers, f"{kind}Tokenizer")(*_trained(True), **named)
    else:
        vocab = _trained(False)[0]
        made = getattr(transformers, f"{kind}Tokenizer")(vocab, _all_merges(vocab), add_bos_token=True, **named)
    made.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    made.chat_template = TEMPLATE
    return made
