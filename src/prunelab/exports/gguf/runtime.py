"""A GGUF file in llama.cpp: what it predicts, how it splits text, and how fast it is."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.errors import InputError, RunError
from prunelab.evaluate.kl import top_k_kl
from prunelab.exports.base import RuntimeSetup, mismatch
from prunelab.exports.gguf.tokenizer import embedding_rows, end_tokens
from prunelab.files import scratch_dir
from prunelab.hardware.timing import Rates
from prunelab.models.kinds.language import LanguageModel
from prunelab.probe.servers.client import Client, locate
from prunelab.probe.servers.llama_cpp import LlamaCpp
from prunelab.probe.servers.process import (
    device_flags,
    environment_for,
    find_program,
    gguf_parts,
    launch_notes,
    llama_server,
)
from prunelab.results.prune import RuntimeCheck
from prunelab.specs.probing import ServerSettings

COMPARED_TOKENS, EVERY, TEMPLATE_EVERY = 48, 4, 8
LISTED = 1024  # tokens of each prediction; all others count as one
MAX_KL = 0.1  # llama.cpp rounds its activations, which costs about a fiftieth of this.
ONE_SLOT = ServerSettings.model_validate({"concurrency": 1})
PROMPT_TOKENS, NEW_TOKENS = 128, 32  # that are timed
# Model-written texts on which llama.cpp's tokenizer is compared with the model's own.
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


@contextmanager
def serving(file: Path, setup: RuntimeSetup) -> Iterator[tuple[Client, LlamaCpp]]:
    with llama_server(file, ONE_SLOT, setup.device, COMPARED_TOKENS + 8, None, setup.progress.check_stop) as client:
        if not (server := client.wait(LlamaCpp.detect(client, client.wait(locate(client, client.origin))))):
            raise RunError("This llama-server gives no probabilities, so it cannot check the file. Update llama.cpp.")
        yield client, server


def _compared_tokens(model: LanguageModel) -> list[int]:
    window = getattr(model.module.config.get_text_config(), "sliding_window", None) or COMPARED_TOKENS
    tokens = model.tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8")[:2000], verbose=False)["input_ids"]
    return tokens[: min(COMPARED_TOKENS, window, model.position_limit)]


@torch.no_grad()
def _divergence(model: LanguageModel, client: Client, server: LlamaCpp, every: int) -> float:
    """Return the mean KL divergence between the server and the model, at one place in `every`."""
    tokens = _compared_tokens(model)
    lengths = range(len(tokens), 0, -every)[::-1]
    expected = model.logits(torch.tensor([tokens]))[0].double().log_softmax(-1)
    total = 0.0
    for length in lengths:
        listing = client.wait(server.top_log_probs(tokens[:length], LISTED, 0))
        theirs = torch.as_tensor(listing.log_probs).double().exp()
        total += float(top_k_kl(theirs, expected[length - 1, torch.as_tensor(listing.tokens)]))
    return total / len(lengths)


def check_template(model: LanguageModel, file: Path, setup: RuntimeSetup) -> None:
    """Refuse a model whose unquantised file is wrong already, before hours go into quantising it."""
    remedy = "Update llama.cpp and its converter, or use --quantise W4A16 for vLLM."
    try:
        with serving(file, setup) as (client, server):
            kl = _divergence(model, client, server, TEMPLATE_EVERY)
    except (InputError, RunError) as error:
        raise InputError(f"llama.cpp cannot run this model even unquantised. {error} {remedy}") from error
    if not kl <= MAX_KL:
        raise InputError(f"Even unquantised, this model gives other outputs in llama.cpp (a KL of {kl:.2f}). {remedy}")


def compare_with_model(model: LanguageModel, file: Path, setup: RuntimeSetup) -> RuntimeCheck:
    start = _compared_tokens(model)[:EVERY]
    with serving(file, setup) as (client, server):
        kl = _divergence(model, client, server, EVERY)
        differing = _tokenised_differently(model, client, server)
        ignored = [end for end in end_tokens(model) if not client.wait(server.ends_turn(start, end, 0))]
    if not kl <= MAX_KL:
        raise mismatch("GGUF")
    if ignored:
        raise RunError(
            f"llama.cpp does not stop at the end token {model.tokenizer.convert_ids_to_tokens(ignored[0])}, so nothing "
            "was kept. Update llama.cpp, or take that token out of the model's eos_token_id if it is not needed."
        )
    notes = launch_notes(setup.device)
    if differing:
        notes.append(
            f"llama.cpp splits some text into other tokens than transformers does: {', '.join(differing)}. "
            "For such text, tokenise with transformers and send llama.cpp the ids."
        )
    return RuntimeCheck(runtime="llama.cpp", kl=max(kl, 0), same_tokens=not differing, notes=notes)


def _sample_texts(model: LanguageModel) -> dict[str, str]:
    """Return each sample text by the words that describe it to a user."""
    tokenizer, texts = model.tokenizer, SCRIPTS | NORMALISED
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": SCRIPTS["Latin"]}]
        texts["the chat template"] = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    rows = embedding_rows(model)
    added = [token for number, token in sorted(tokenizer.added_tokens_decoder.items()) if number < rows]
    for name, is_special in (("special tokens", True), ("added words", False)):
        # A token may swallow the spaces beside it, or count only as a whole word.
        if tokens := [token.content for token in added if token.special == is_special]:
            texts[f"text around {name}"] = "\n".join(f"{text}one {text} two{text}three{text}" for text in tokens)
    return texts


def _tokenised_differently(model: LanguageModel, client: Client, server: LlamaCpp) -> list[str]:
    """Name the kinds of text for which llama.cpp gives other tokens than the model's own tokenizer."""

    def is_same(text: str, add_special: bool) -> bool:
        ours = model.tokenizer(text, add_special_tokens=add_special, verbose=False)["input_ids"]
        return client.wait(server.tokenize(text, add_special)) == ours

    differing = [name for name, text in _sample_texts(model).items() if not is_same(text, add_special=False)]
    if not is_same("a", add_special=True):
        differing.append("the tokens that open and close a text")
    return differing


def rates(file: Path, device: torch.device) -> Rates:
    """Time a file with llama-bench, which warms up first."""
    with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
        parts = gguf_parts(str(file))
        links = [Path(folder, part.name.replace(",", "")) for part in parts]  # llama-bench splits a path at each comma.
        for link, part in zip(links, parts, strict=True):
            link.symlink_to(part)
        flags = {
            "--model": f"./{links[0].name}",
            "--n-prompt": PROMPT_TOKENS,
            "--n-gen": NEW_TOKENS,
            "--repetitions": 1,
        }
        flags |= {"--output": "json"} | device_flags(device)
        line = [find_program("llama-bench"), *(str(word) for flag in flags.items() for word in flag)]
        done = subprocess.run(line, cwd=folder, env=environment_for(device), capture_output=True, check=False)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"llama-bench could not run {file.name}: {last or f'exit code {done.returncode}'}.")
    return {"tokens read" if run["n_prompt"] else "tokens written": run["avg_ts"] for run in json.loads(done.stdout)}
