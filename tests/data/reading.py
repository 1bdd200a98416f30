"""Small files, read as a probe reads them."""

import json
from pathlib import Path

from prunelab.data.questions.probe import load_probe_data
from prunelab.data.text.windows import TextRequest
from prunelab.progress import Progress
from prunelab.specs.jobs import ProbeSpec


def load(*sources, **settings):
    return load_probe_data(ProbeSpec(model="m", pruned="p", data=[str(each) for each in sources], **settings))


def text_windows(source, tokenizer, window, count=None, tested=None, **settings):
    """Return the windows of a text, and the notes on it."""
    progress, notes = Progress(), []
    progress.note = notes.append
    return TextRequest("text", str(source), count, **settings).windows(tokenizer, window, progress, tested), notes


def lines(*records):
    return "".join(json.dumps(each) + "\n" for each in records)


def read(name, text, **settings):
    Path(name).write_text(text, encoding="utf-8")
    return load(name, **settings)


def questions(data):
    return [question for each in data.questions for question in each.questions]


def golds(data):
    return [question.answers[0] for question in questions(data)]


def turns(data):
    return [[(each["role"], each["content"]) for each in prompt.messages] for prompt in data.prompts]
