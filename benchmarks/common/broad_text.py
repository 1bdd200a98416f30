"""Local stand-ins for the default calibration, and other texts to judge on, from the public data sets and Python."""

import json
import random
import sysconfig
from pathlib import Path

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# XQuAD has the same articles in every language, so each use takes its own articles.
ARTICLES = {"calibration": slice(0, 24), "development": slice(24, 36), "test": slice(36, 48)}
CALIBRATED_LANGUAGES = ("es", "zh", "ar", "hi")
SHARES = {"prose": 3, "code": 2, "languages": 2, "chat": 1}
MODULES = {"calibration": "[a-p]*.py", "development": "s[m-t]*.py", "test": "t[a-r]*.py"}


def articles(data, language):
    return json.loads((data / f"xquad/xquad.{language}.json").read_text(encoding="utf-8"))["data"]


def passages(data, language, use):
    chosen = articles(data, language)[ARTICLES[use]]
    return [paragraph["context"] for article in chosen for paragraph in article["paragraphs"]]


def code(use):
    """Return pieces from the middle of modules, past their licences and imports."""
    texts = [file.read_text(encoding="utf-8") for file in sorted(STANDARD_LIBRARY.glob(MODULES[use]))]
    return [text[start : start + 2500] for text in texts for start in range(6000, len(text) - 2500, 15000)]


def chats(data, tokenizer):
    lines = (data / "gsm8k/test-300.jsonl").read_text(encoding="utf-8").splitlines()
    turns = [[("user", row["question"]), ("assistant", row["answer"])] for row in map(json.loads, lines)]
    messages = [[{"role": role, "content": text} for role, text in pair] for pair in turns]
    return [tokenizer.apply_chat_template(each, tokenize=False) for each in messages]


def calibration(data, tokenizer, windows, window):
    """Return a text of so many windows, in which the kinds of text take turns."""
    documents = {
        "prose": (data / "text/c4-sample.txt").read_text(encoding="utf-8").splitlines()[:500],
        "code": code("calibration"),
        "languages": [text for language in CALIBRATED_LANGUAGES for text in passages(data, language, "calibration")],
        "chat": chats(data, tokenizer),
    }
    tokens = {}
    for kind, texts in documents.items():
        random.Random(0).shuffle(texts)
        tokens[kind] = [token for text in texts for token in tokenizer.encode(text + "\n\n")[:window]]
    turns, chosen = [kind for kind, share in SHARES.items() for _ in range(share)], []
    for number in range(windows):
        kind = turns[number * 3 % len(turns)]
        chosen, tokens[kind] = chosen + tokens[kind][:window], tokens[kind][window:]
    return tokenizer.decode(chosen)


def judged_texts(data, use):
    """Return prose, code and another language. The test's is German, which the calibration does not have."""
    if use == "development":
        prose, language = (data / "text/c4-sample.txt").read_text(encoding="utf-8").splitlines()[500:], "es"
    else:
        prose, language = [(data / "text/wikitext2-test.txt").read_text(encoding="utf-8")[:100_000]], "de"
    texts = {"prose": prose, "code": code(use), "language": passages(data, language, use)}
    return {kind: "\n\n".join(parts) for kind, parts in texts.items()}
