"""From the name of a GGUF file or a URL to a backend. Small trial requests find what its server can do."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from prunelab.errors import InputError, RunError
from prunelab.evaluate.prompts import Prompter
from prunelab.files import RECORD, Json, digest, digest_files, json_object_in
from prunelab.hardware.devices import HOST
from prunelab.probe.servers.backend import ChatBackend, ServerBackend
from prunelab.probe.servers.client import MORE_CONTEXT, Client, Endpoint, StopCheck, check_key, client_for, locate
from prunelab.probe.servers.completions import TOP_KS, Completions
from prunelab.probe.servers.dialect import Dialect
from prunelab.probe.servers.llama_cpp import LlamaCpp
from prunelab.probe.servers.ollama import CONTEXT_HINT, Ollama
from prunelab.probe.servers.process import gguf_parts, launch_notes, llama_server, server_version
from prunelab.probe.servers.tokenizer import ServerTokenizer
from prunelab.probe.servers.vocabulary import ServerVocabulary
from prunelab.seen_data import with_seen_data
from prunelab.specs.choices import is_url
from prunelab.specs.probing import ServerSettings

SPARE_TOKENS = 8  # llama.cpp stops just short of the end of a slot.
OTHER_VOCABULARY_FACTOR = 3  # Another vocabulary may need this many times the tokens for the same text.
LIST_TIMEOUT = 30.0
TOKENIZER_CONTEXT = 256
ONLY_MAPPED = {"LLAMA_ARG_REPACK": "0"}  # Repacking would copy the weights into memory.
UNKNOWN_CONTEXT = 1 << 21  # A server that does not tell its context is tried with the longest prompt instead.
AnyBackend = ServerBackend | ChatBackend
Note = Callable[[str], None]


@dataclass(frozen=True)
class Served:
    label: str
    fingerprint: str
    method: Literal["gguf", "server"]
    reusable: bool  # Its results may be kept for another run. The model behind a URL can change.
    runtime: str = ""  # This is llama.cpp's version, since another may round otherwise.
    record: Json = field(default_factory=dict)  # For a file that prunelab exported, it says what calibrated it.


def describe(name: str, settings: ServerSettings) -> Served:
    """Identify a served model. Raise InputError for whatever can be found wrong without running it."""
    if not is_url(name):
        first, *others = gguf_parts(name)
        record = with_seen_data(json_object_in(first.with_name(f"{first.name}.{RECORD}")))
        fingerprint = digest_files([first, *others])
        return Served(first.name, fingerprint, "gguf", reusable=True, runtime=server_version(), record=record)
    with client_for(name, settings.model_copy(update={"timeout": min(settings.timeout, LIST_TIMEOUT)})) as client:
        try:
            endpoint = client.wait(locate(client, name))
            client.wait(check_key(client, endpoint))
        except RunError as error:
            raise InputError(str(error)) from None
    # llama.cpp may name a model by its whole path.
    model = Path(endpoint.model).name if endpoint.model.startswith("/") else endpoint.model
    label = f"{model} at {client.origin.partition('//')[2]}"
    return Served(label, digest(client.origin, endpoint.api, endpoint.model), "server", reusable=False)


@contextmanager
def serving(
    name: str,
    settings: ServerSettings,
    prompter: Prompter,
    device: torch.device,
    context_tokens: int,
    log: Path | None,
    note: Note,
    check_stop: StopCheck = lambda: None,
) -> Iterator[AnyBackend]:
    """Provide a backend with room for `context_tokens`, the longest prompt plus output. `log` is for llama-server.

    `note` may get a text more than once, and from the client's thread.
    """
    if is_url(name):
        with client_for(name, settings, check_stop) as client:
            yield client.wait(_discover(client, name, prompter, context_tokens, note))
        return
    for text in launch_notes(device):
        note(text)
    # Only a file with another vocabulary is started a second time, with a larger context.
    for factor in (1, OTHER_VOCABULARY_FACTOR):
        context = factor * context_tokens + SPARE_TOKENS
        with llama_server(gguf_parts(name)[0], settings, device, context, log, check_stop) as client:
            backend = client.wait(_discover(client, client.origin, prompter, context_tokens, note))
            if "distributions" in backend.capabilities or factor > 1:
                yield backend
                return


@contextmanager
def served_tokenizer(
    name: str, settings: ServerSettings, check_stop: StopCheck
) -> Iterator[tuple[ServerTokenizer, int]]:
    """Provide a served model's tokenizer, and the most tokens that it can read.

    A file's tokenizer is needed while other models run. So it has a server of its own, which stays off the device
    and only maps the weights.
    """
    if is_url(name):
        opening: AbstractContextManager[Client] = client_for(name, settings, check_stop)
    else:
        alone = settings.model_copy(update={"concurrency": 1})
        opening = llama_server(gguf_parts(name)[0], alone, HOST, TOKENIZER_CONTEXT, None, check_stop, ONLY_MAPPED)
    with opening as client:
        endpoint = client.wait(locate(client, name if is_url(name) else client.origin))
        tokenizer = ServerTokenizer(client.wait(_dialect_of(client, endpoint)))
        yield tokenizer, (endpoint.context if is_url(name) else endpoint.trained_context) or UNKNOWN_CONTEXT


async def _dialect_of(client: Client, endpoint: Endpoint) -> Dialect | None:
    for kind in (Ollama, LlamaCpp, Completions):
        if dialect := await kind.detect(client, endpoint):
            return dialect
    return None


async def _discover(client: Client, url: str, prompter: Prompter, context_tokens: int, note: Note) -> AnyBackend:
    """Return the backend that suits a server, and note what the user should know of it."""
    endpoint = await locate(client, url)
    if endpoint.context and endpoint.context < context_tokens:
        raise _too_long(context_tokens, endpoint.context)
    # A reference that shows no chat template can be asked only in chats, so the others are asked alike.
    dialect = None if prompter.takes_only_chats else await _dialect_of(client, endpoint)
    if dialect is None:
        chat = await ChatBackend.detect(client, endpoint, prompter, note)
        if not endpoint.context:
            await _check_truncation(chat, context_tokens, note)
        return chat
    vocabulary = await ServerVocabulary.of(dialect, prompter)
    backend = ServerBackend(vocabulary, [mismatch async for mismatch in vocabulary.mismatches()])
    if isinstance(dialect, Ollama):
        note("Ollama gets the exact prompts as text. It scores no options, and its distributions are not compared.")
        await _check_truncation(dialect, context_tokens, note)
    elif not vocabulary.is_shared:
        what = "does not show its" if vocabulary.is_shared is None else "has another"
        lost = "distributions cannot be compared" + ("" if vocabulary.has_tokens else ", and options cannot be scored")
        note(f"The served model {what} vocabulary. It gets the same text, in its own tokens, so {lost}.")
    if isinstance(dialect, Completions):
        if not (vocabulary.has_tokens or endpoint.context):
            await _check_truncation(dialect, context_tokens, note)
        if "distributions" in backend.capabilities and dialect.top_k < min(TOP_KS[0], len(prompter.tokenizer)):
            note(
                f"The server lists only its {dialect.top_k} likeliest tokens, so its KL divergence reads too low. "
                f"vLLM lists more if it is started with --max-logprobs {TOP_KS[0]}."
            )
    return backend


async def _check_truncation(server: Completions | Ollama | ChatBackend, context_tokens: int, note: Note) -> None:
    """Refuse a server that silently cuts long prompts. Each " a" is a token, so its count shows it."""
    if (shortest := await server.count_tokens("a")) is None:
        note("The server does not count a prompt's tokens, so prunelab cannot tell whether it cuts long ones.")
    elif (extra_tokens := context_tokens - shortest - 1) > 0:
        read = await server.count_tokens("a" + " a" * extra_tokens)
        if read is not None and read < shortest + extra_tokens:
            raise _too_long(context_tokens, read, f" {CONTEXT_HINT}")


def _too_long(needed: int, room: int, hint: str = "") -> InputError:
    problem = f"The longest prompt and its reply need {needed} tokens, but the served model reads only {room}."
    return InputError(f"{problem} {MORE_CONTEXT}{hint}")
