"""Finding what a server can do, by small trial requests."""

from collections.abc import Awaitable, Callable

from prunelab.errors import InputError
from prunelab.probe.prompts import Prompter
from prunelab.probe.servers.address import Endpoint
from prunelab.probe.servers.backend import ServerBackend
from prunelab.probe.servers.chat import ChatBackend
from prunelab.probe.servers.client import MORE_CONTEXT, Client
from prunelab.probe.servers.completions import WIDTHS, Completions
from prunelab.probe.servers.llama_cpp import LlamaCpp
from prunelab.probe.servers.vocabulary import ServerVocabulary


async def discover(
    client: Client, endpoint: Endpoint, prompter: Prompter, context_tokens: int, note: Callable[[str], None]
) -> ServerBackend | ChatBackend:
    if endpoint.context and endpoint.context < context_tokens:
        raise _too_long(context_tokens, endpoint.context)
    dialect = await LlamaCpp.found(client, endpoint) or await Completions.found(client, endpoint)
    if dialect is None:
        chat = await ChatBackend.found(client, endpoint, prompter, note)
        if not endpoint.context:
            await _check_reads_all(chat.count, context_tokens, note)
        return chat
    vocabulary = await ServerVocabulary.of(dialect, prompter)
    backend = ServerBackend(client, dialect, vocabulary, await vocabulary.mismatches(prompter))
    if not vocabulary.is_shared:
        what = "does not show its" if vocabulary.is_shared is None else "has another"
        lost = "distributions cannot be compared" + ("" if vocabulary.has_tokens else ", and options cannot be scored")
        note(f"The served model {what} vocabulary. It gets the same text, in its own tokens, so {lost}.")
    if isinstance(dialect, LlamaCpp):
        return backend
    if not (backend.vocabulary.has_tokens or endpoint.context):
        await _check_reads_all(dialect.count, context_tokens, note)
    if "distributions" in backend.capabilities and dialect.listed < min(WIDTHS[0], len(prompter.tokenizer)):
        note(
            f"The server lists only its {dialect.listed} likeliest tokens, so its KL divergence reads too low. "
            f"vLLM lists more if it is started with --max-logprobs {WIDTHS[0]}."
        )
    return backend


async def _check_reads_all(
    count: Callable[[str], Awaitable[int | None]], context_tokens: int, note: Callable[[str], None]
) -> None:
    """Ollama cuts a long prompt without a word. Each " a" is one token, so a cut shows in the server's count."""
    if (shortest := await count("a")) is None:
        note("The server does not count a prompt's tokens, so prunelab cannot tell whether it cuts long ones.")
    elif (more := context_tokens - shortest - 1) > 0:
        read = await count("a" + " a" * more)
        if read is not None and read < shortest + more:
            raise _too_long(context_tokens, read, " For Ollama, set OLLAMA_CONTEXT_LENGTH.")


def _too_long(needed: int, room: int, hint: str = "") -> InputError:
    return InputError(
        f"The longest prompt and its reply need {needed} tokens, but the served model reads only {room}. "
        f"{MORE_CONTEXT}{hint}"
    )
