"""A GGUF file in llama.cpp: what it predicts, how it splits text, and how fast it is."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from prunelab.data.text import BUILT_IN_TEXT
from prunelab.errors import RunError
from prunelab.exports.base import Rates, Setting, mismatch
from prunelab.files import scratch_dir
from prunelab.models.language import LanguageModel
from prunelab.probe.servers.address import locate
from prunelab.probe.servers.dialect import Listing
from prunelab.probe.servers.llama_cpp import LlamaCpp
from prunelab.probe.servers.process import device_flags, environment_for, find_program, launch_notes, llama_server
from prunelab.results.prune import RuntimeCheck
from prunelab.specs.probing import ServerSettings

SCRIPTS = {
    "Latin": "Don't prune  2,048 weights in 1987:\n\tthe café's naïve façade stays.",
    "Cyrillic": "Эта модель стала меньше и быстрее.",
    "Greek": "Το μοντέλο έγινε μικρότερο.",
    "Arabic": "أصبح النموذج أصغر وأسرع.",
    "Devanagari": "यह मॉडल छोटा और तेज है।",
    "Thai": "โมเดลนี้เล็กลงและเร็วขึ้น",
    "Han": "这个模型更小，也更快。",
}
CHAT = "the chat template"
COMPARED_TOKENS, EVERY = 48, 4
LISTED = 1024  # tokens of each prediction; all others count as one
MOST_KL = 0.1  # llama.cpp rounds its activations, which costs about a fiftieth of this
ONE_SLOT = ServerSettings.model_validate({"concurrency": 1})
READ, WRITTEN = 128, 32  # tokens that are timed


def predictions_and_tokens(
    file: Path, prompts: Sequence[list[int]], texts: Sequence[str], setting: Setting
) -> tuple[list[Listing], list[Any]]:
    """The prediction after each prompt, and the tokens of each text."""
    context = max(map(len, prompts), default=0) + 8
    with llama_server(file, ONE_SLOT, setting.device, context, None, setting.progress.check_stop) as client:
        if not (server := client.wait(LlamaCpp.found(client, client.wait(locate(client, client.origin))))):
            raise RunError("This llama-server gives no probabilities, so it cannot check the file. Update llama.cpp.")
        listings = [client.wait(server.listing(prompt, LISTED, 0)) for prompt in prompts]
        return listings, [client.wait(server.tokenize(text, add_special=False)) for text in texts]


def compare_with_model(model: LanguageModel, file: Path, setting: Setting) -> RuntimeCheck:
    tokenizer, texts = model.tokenizer, dict(SCRIPTS)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": SCRIPTS["Latin"]}]
        texts[CHAT] = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    window = getattr(model.module.config.get_text_config(), "sliding_window", None) or COMPARED_TOKENS
    tokens = tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8")[:2000], verbose=False)["input_ids"]
    tokens = tokens[: min(COMPARED_TOKENS, window, model.position_limit)]
    ends = range(len(tokens), 0, -EVERY)[::-1]
    listings, split = predictions_and_tokens(file, [tokens[:end] for end in ends], list(texts.values()), setting)
    expected = model.logits(torch.tensor([tokens]))[0].double().log_softmax(-1)
    kl = sum(_divergence(each, expected[end - 1]) for each, end in zip(listings, ends, strict=True)) / len(ends)
    if not kl <= MOST_KL:
        raise mismatch("GGUF")
    ours = tokenizer(list(texts.values()), add_special_tokens=False)["input_ids"]
    others = [name for name, a, b in zip(texts, ours, split, strict=True) if a != b]
    notes = [f"llama.cpp splits some text into other tokens than transformers does: {', '.join(others)}."] * bool(
        others
    )
    return RuntimeCheck(
        runtime="llama.cpp", kl=max(kl, 0), same_tokens=not others, notes=launch_notes(setting.device) + notes
    )


def _divergence(listing: Listing, expected: torch.Tensor) -> float:
    shares = (torch.as_tensor(listing.log_probs).double().exp(), expected[torch.as_tensor(listing.tokens)].exp())
    theirs, ours = (torch.cat([each, (1 - each.sum(0, keepdim=True)).clamp(min=1e-6)]) for each in shares)
    return float((theirs.xlogy(theirs) - theirs * ours.clamp(min=1e-300).log()).sum())


def rates(file: Path, device: torch.device) -> Rates:
    """By llama-bench, which warms up first."""
    with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
        (link := Path(folder, "model.gguf")).symlink_to(file.absolute())  # it would split a path at each comma
        flags = {"--model": link.name, "--n-prompt": READ, "--n-gen": WRITTEN, "--repetitions": 1, "--output": "json"}
        line = [
            find_program("llama-bench"),
            *(str(word) for flag in (flags | device_flags(device)).items() for word in flag),
        ]
        done = subprocess.run(line, cwd=folder, env=environment_for(device), capture_output=True, check=False)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"llama-bench could not run {file.name}: {last or f'exit code {done.returncode}'}.")
    return {"tokens read" if each["n_prompt"] else "tokens written": each["avg_ts"] for each in json.loads(done.stdout)}
