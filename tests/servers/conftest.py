from contextlib import contextmanager

import pytest
import torch

from prunelab.probe.servers import client
from prunelab.probe.servers.opening import serving
from prunelab.specs.probing import KEY_VARIABLE, ServerSettings
from tests.gguf_files import tiny_gguf
from tests.servers import plain


@pytest.fixture(autouse=True)
def no_keys_and_short_waits(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setattr(client, "FIRST_WAIT", 0.001)


@pytest.fixture(scope="session")
def damaged_file(tmp_path_factory):
    return tiny_gguf(plain.damaged(), tmp_path_factory.mktemp("gguf") / "damaged.gguf")


@pytest.fixture(scope="session")
def opened():
    @contextmanager
    def opened(name, context=200, log=None, device="cpu", **settings):
        notes, settings = [], ServerSettings(**settings)
        with serving(name, settings, plain.prompter(), torch.device(device), context, log, notes.append) as backend:
            yield backend, notes

    return opened
