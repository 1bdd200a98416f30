"""A GGUF file in llama.cpp: what it predicts, how it splits text, and how fast it is."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.errors import RunError
from prunelab.exports.base import Rates, RuntimeSetup, mismatch
from prunelab.exports.gguf.samples import sample_texts
from prunelab.exports.gguf.tokenizer import end_tokens
from prunelab.files import scratch_dir
from prunelab.models.kinds.language import LanguageModel
from prunelab.probe.servers.address import locate
from prunelab.probe.servers.client import Client
from prunelab.probe.servers.dialect import TopLogProbs
from prunelab.probe.servers.llama_cpp import LlamaCpp
from prunelab.probe.servers.process import device_flags, environment_for, find_program, launch_notes, llama_server
from prunelab.results.prune import RuntimeCheck
from prunelab.specs.probing import ServerSettings

COMPARED_TOKENS, EVERY = 48, 4
LISTED = 1024  # tokens of each prediction; all others count as one
MOST_KL = 0.1  # llama.cpp rounds its activations, which costs about a fiftieth of this
ONE_SLOT = ServerSettings.model_validate({"concurrency": 1})
READ, WRITTEN = 128, 32  # tokens that are timed


@contextmanager
def serving(file: Path, setting: RuntimeSetup) -> Iterator[tuple[Client, LlamaCpp]]:
    with llama_server(file, ONE_SLOT, setting.device, COMPARED_TOKENS + 8, None, setting.progress.check_stop) as client:
        if not (server := client.wait(LlamaCpp.found(client, client.wait(locate(client, client.origin))))):
            raise RunError("This llama-server gives no probabilities, so it cannot check the file. Update llama.cpp.")
        yield client, server


def compare_with_model(model: LanguageModel, file: Path, setting: RuntimeSetup) -> RuntimeCheck:
    window = getattr(model.module.config.get_text_config(), "sliding_window", None) or COMPARED_TOKENS
    tokens = model.tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8")[:2000], verbose=False)["input_ids"]
    tokens = tokens[: min(COMPARED_TOKENS, window, model.position_limit)]
    lengths = range(len(tokens), 0, -EVERY)[::-1]
    with serving(file, setting) as (client, server):
        listings = [client.wait(server.listing(tokens[:length], LISTED, 0)) for length in lengths]
        differing = _split_otherwise(model, client, server)
        passed = [each for each in end_tokens(model) if not client.wait(server.ends_turn(tokens[:EVERY], each, 0))]
    expected = model.logits(torch.tensor([tokens]))[0].double().log_softmax(-1)
    kl = sum(_divergence(each, expected[end - 1]) for each, end in zip(listings, lengths, strict=True)) / len(lengths)
    if not kl <= MOST_KL:
        raise mismatch("GGUF")
    if passed:
        raise RunError(
            f"llama.cpp does not stop at the end token {model.tokenizer.convert_ids_to_tokens(passed[0])}, so nothing "
            "was kept. Update llama.cpp, or take that token out of the model's eos_token_id if it is not needed."
        )
    notes = launch_notes(setting.device)
    if differing:
        notes.append(
            f"llama.cpp splits some text into other tokens than transformers does: {', '.join(differing)}. "
            "For such text, tokenise with transformers and send llama.cpp the ids."
        )
    return RuntimeCheck(runtime="llama.cpp", kl=max(kl, 0), same_tokens=not differing, notes=notes)


def _split_otherwise(model: LanguageModel, client: Client, server: LlamaCpp) -> list[str]:
    """Name the kinds of text for which llama.cpp gives other tokens than the model's own tokenizer."""

    def is_same(text: str, add_special: bool) -> bool:
        ours = model.tokenizer(text, add_special_tokens=add_special, verbose=False)["input_ids"]
        return client.wait(server.tokenize(text, add_special)) == ours

    differing = [name for name, text in sample_texts(model).items() if not is_same(text, add_special=False)]
    if not is_same("a", add_special=True):
        differing.append("the tokens that open and close a text")
    return differing


def _divergence(listing: TopLogProbs, expected: torch.Tensor) -> float:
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
