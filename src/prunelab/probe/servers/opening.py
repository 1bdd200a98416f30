"""From the name of a GGUF file or a URL to a backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from prunelab.errors import InputError, RunError
from prunelab.files import RECORD, Json, digest, digest_files, table_in
from prunelab.probe.prompts import Prompter
from prunelab.probe.servers.address import check_key, client_for, locate
from prunelab.probe.servers.backend import ServerBackend
from prunelab.probe.servers.chat import ChatBackend
from prunelab.probe.servers.discovery import discover
from prunelab.probe.servers.gguf import parts_of
from prunelab.probe.servers.process import launch_notes, llama_server, server_version
from prunelab.seen_data import with_seen_data
from prunelab.specs.catalogue import is_url
from prunelab.specs.probing import ServerSettings

SPARE_TOKENS = 8  # llama.cpp stops just short of the end of a slot
OTHER_VOCABULARY = 3  # times as many tokens may be needed for the same text
LIST_TIMEOUT = 30.0


@dataclass(frozen=True)
class Served:
    label: str
    fingerprint: str
    method: Literal["gguf", "server"]
    reusable: bool  # whether its results may be kept for another run; the model behind a URL can change
    runtime: str = ""  # llama.cpp's version, since another may round otherwise
    record: Json = field(default_factory=dict)  # of a file that prunelab exported, which says what calibrated it


def describe(name: str, settings: ServerSettings) -> Served:
    """Raises InputError for whatever can be found wrong without running the model."""
    if not is_url(name):
        parts = parts_of(name)
        record = with_seen_data(table_in(parts[0].with_name(f"{parts[0].name}.{RECORD}")))
        return Served(
            parts[0].name, digest_files(parts), "gguf", reusable=True, runtime=server_version(), record=record
        )
    brisk = settings.model_copy(update={"timeout": min(settings.timeout, LIST_TIMEOUT)})
    with client_for(name, brisk) as client:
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
    note: Callable[[str], None],
    after_step: Callable[[], None] = lambda: None,
) -> Iterator[ServerBackend | ChatBackend]:
    """`context_tokens` is the longest prompt plus output, and `log` takes the output of a file's llama-server.

    `note` and `after_step`, which may raise to stop a slow start, are called from this thread.
    """
    notes: list[str] = []
    if is_url(name):
        with client_for(name, settings) as client:
            endpoint = client.wait(locate(client, name), after_step)
            backend = client.wait(discover(client, endpoint, prompter, context_tokens, notes.append), after_step)
            yield _noted(backend, notes, note)
        return
    for factor in (1, OTHER_VOCABULARY):
        notes, context = launch_notes(device), factor * context_tokens + SPARE_TOKENS
        with llama_server(parts_of(name)[0], settings, device, context, log, after_step) as client:
            endpoint = client.wait(locate(client, client.origin), after_step)
            backend = client.wait(discover(client, endpoint, prompter, context_tokens, notes.append), after_step)
            if "distributions" in backend.capabilities or factor == OTHER_VOCABULARY:
                yield _noted(backend, notes, note)
                return


def _noted(
    backend: ServerBackend | ChatBackend, notes: list[str], note: Callable[[str], None]
) -> ServerBackend | ChatBackend:
    for each in notes:
        note(each)
    if isinstance(backend, ChatBackend):
        backend.note = note  # it may learn more as it answers
    return backend
