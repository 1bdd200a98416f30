"""The llama-server that prunelab starts for a file, and files that are not what they should be."""

import copy
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import torch

from prunelab.errors import InputError, RunError
from prunelab.evaluate.backend import Decoding
from prunelab.evaluate.prompts import Prompter
from prunelab.probe.servers import process
from prunelab.probe.servers.opening import describe, serving
from prunelab.selfcheck.models import trained_tokenizer
from prunelab.specs.choices import is_served
from prunelab.specs.probing import Prompts, ServerSettings
from tests import tiny
from tests.gguf_files import needs_llama_cpp, tiny_gguf, write_gguf
from tests.processes import until
from tests.servers import plain

pytestmark = pytest.mark.slow

SETTINGS = ServerSettings()


def server_of(file):
    (found,) = [each for each in psutil.Process().children() if is_running(each) and str(file) in each.cmdline()]
    return found


def is_running(each):
    try:
        return each.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_what_is_served():
    assert all(map(is_served, ["a.gguf", "b/A.GGUF", "http://localhost:1", "HTTPS://localhost/v1#m"]))
    assert not any(map(is_served, ["org/model-GGUF", "folder"]))


def test_a_file_is_known_by_all_its_parts_and_by_the_release_that_runs_it(monkeypatch):
    (program := Path("llama-server")).touch(0o755)
    program.write_text('#!/bin/sh\necho "found 2 devices" >&2; echo "version: 7 (abc)" >&2')
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", ".")
    first, second = (Path(f"m-0000{part}-of-00002.gguf") for part in (1, 2))
    first.write_bytes(b"GGUF one")
    with pytest.raises(InputError, match=r"00002-of-00002.*All 2 parts"):
        describe(first.name, SETTINGS)
    second.write_bytes(b"GGUF two")
    served = describe(second.name, SETTINGS)
    assert (served.label, served.method, served.reusable) == (first.name, "gguf", True)
    second.write_bytes(b"GGUF another")
    assert describe(first.name, SETTINGS).fingerprint != served.fingerprint
    assert served.runtime == "version: 7 (abc)"
    program.write_bytes(b"for another processor")
    with pytest.raises(InputError, match=r"Cannot run .*llama-server"):
        describe(first.name, SETTINGS)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"<html>", "not a GGUF"), (b"GGUF", "no llama-server.*conda.*PRUNELAB_LLAMA_CPP")],
)
def test_what_cannot_be_run_is_refused_at_once(content, message, monkeypatch):
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", "nowhere")
    if content:
        Path("model.gguf").write_bytes(content)
    with pytest.raises(InputError, match=message):
        describe("model.gguf", SETTINGS)


def test_the_chosen_card_is_the_only_one_that_it_sees(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert process.environment_for(torch.device("cuda:1"))["CUDA_VISIBLE_DEVICES"] == "6"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert process.environment_for(torch.device("cuda:1"))["CUDA_VISIBLE_DEVICES"] == "1"


@needs_llama_cpp
def test_it_is_private_and_ends_with_its_context(damaged_file, opened, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_HOST", "127.0.0.2")
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/moved")
    monkeypatch.setenv("OPENAI_API_KEY", "not for llama.cpp")
    file = shutil.copy(damaged_file, Path("a model.GGUF").absolute())
    with opened(str(file), log=Path("logs/server.log"), concurrency=3) as (backend, notes):
        server = server_of(file)
        family, key = [server, *server.children()], server.environ()["LLAMA_API_KEY"]
        assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
        assert key not in " ".join(server.cmdline()) + Path("logs/server.log").read_text()
        assert "OPENAI_API_KEY" not in server.environ()
        with httpx.Client(base_url=backend.client.origin, trust_env=False) as http:
            assert http.post("/completion", json={"prompt": "a"}).status_code == 401
            assert http.get("/", headers={"Authorization": f"Bearer {key}"}).status_code == 404
        assert backend.dialect.slots == 3
        assert "ignores LLAMA_ARG_API_PREFIX, LLAMA_ARG_HOST" in notes[0]
    until(lambda: not any(map(is_running, family)))


@needs_llama_cpp
def test_it_ends_when_its_owner_is_killed(damaged_file):
    owner = f"""
import sys, types, pathlib
# Importing torch would take most of this test's time.
sys.modules["torch"] = types.SimpleNamespace(device=None, get_num_threads=lambda: 1)
from prunelab.probe.servers.process import ServerSettings, llama_server
cpu = types.SimpleNamespace(type="cpu")
with llama_server(pathlib.Path({damaged_file!r}), ServerSettings(), cpu, 64, pathlib.Path("log").absolute(), int):
    print("ready", flush=True)
    input()
"""
    source = Path(process.__file__).parents[3]
    line = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(source)!r}){owner}"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "ready\n"
        family = psutil.Process(child.pid).children(recursive=True)
        assert "llama-server" in [each.name() for each in family]
        child.kill()
        until(lambda: not any(map(is_running, family)))


@needs_llama_cpp
def test_its_death_is_explained(damaged_file, opened):
    file = shutil.copy(damaged_file, Path("own.gguf").absolute())
    with opened(str(file)) as (backend, _):
        server_of(file).kill()
        with pytest.raises(RunError, match=r"ended in mid-run.*signal 9"):
            backend.answer(plain.queries(), plain.prompter(), Decoding(2))


@needs_llama_cpp
def test_a_file_that_will_not_load_gives_the_cause(opened):
    write_gguf(plain.dense().module, plain.dense().tokenizer, "odd.gguf", "from-the-future", "f16")
    with pytest.raises(InputError, match=r"could not load odd.gguf.*unknown pre-tokenizer"), opened("odd.gguf"):
        pass


@pytest.mark.parametrize(
    ("first_start", "starts", "cause"),
    [
        ("echo loading; exit 1", 2, "error: the later reason; exit code 1"),
        ('echo "error: couldn\'t bind"; exit 1', 2, "error: the later reason; exit code 1"),
        ("echo 'error: the first reason'; exit 1", 1, "error: the first reason; exit code 1"),
        ("echo loading; kill -9 $$", 1, "loading; killed by signal 9"),
    ],
)
def test_it_is_started_again_only_for_a_taken_port_or_a_lost_reason(first_start, starts, cause, monkeypatch):
    (program := Path("llama-server")).touch(0o755)
    program.write_text(
        "#!/bin/sh\necho start >> starts\n"
        f"if [ $(wc -l < starts) = 1 ]; then {first_start}; fi\necho 'error: the later reason'; exit 1"
    )
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", ".")
    server = process.llama_server(Path("m.gguf"), SETTINGS, torch.device("cpu"), 64, None, int)
    with pytest.raises(InputError, match=f"could not load m.gguf: {cause}"), server:
        pass
    assert len(Path("starts").read_text().split()) == starts


@needs_llama_cpp
def test_a_model_with_too_short_a_context_is_refused(damaged_file, opened):
    with pytest.raises(InputError, match=r"need 1100 tokens.*only 1024"), opened(damaged_file, 1100):
        pass


@needs_llama_cpp
def test_scores_that_are_not_finite_are_an_error(opened):
    model = copy.deepcopy(plain.dense())
    model.module.lm_head.weight[5] = torch.nan
    with pytest.raises(RunError, match="not finite"), opened(tiny_gguf(model, "nan.gguf")):
        pass


@needs_llama_cpp
def test_its_own_template_is_a_mismatch_and_not_used(opened):
    template = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    model, query = plain.dense(), plain.queries()[0]
    write_gguf(model.module, tiny.tokenizer(template), "own.gguf", "gpt-2", "f32")
    with opened("own.gguf") as (backend, _):
        (reply,) = backend.answer([query], plain.prompter(), Decoding(4))
    assert reply.greedy == plain.completion(model, query.prompt, 4)
    assert any("chat template writes" in each and "[INST] Hello?" in each for each in backend.mismatches)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("{% set messages = messages[-1:] %}", "its chat template writes"),
        ("{% if 'Hello' in messages[-1].content %}{{ raise_exception('No.') }}{% endif %}", "template is broken"),
    ],
)
def test_a_template_that_forgets_earlier_turns_or_fails_is_a_mismatch(opened, start, words):
    model = plain.dense()
    write_gguf(model.module, tiny.tokenizer(start + model.tokenizer.chat_template), "own.gguf", "gpt-2", "f32")
    with opened("own.gguf") as (backend, _):
        assert words in " ".join(backend.mismatches)


@needs_llama_cpp
def test_a_file_that_does_not_know_the_originals_end_token_is_a_mismatch(damaged_file):
    original = copy.deepcopy(plain.dense().tokenizer)
    original.eos_token = original.bos_token
    prompter, cpu = Prompter(original, Prompts()), torch.device("cpu")
    with serving(damaged_file, ServerSettings(), prompter, cpu, 200, None, print) as backend:
        assert "its tokenizer does not end a reply at '<s>', as the original's does" in backend.mismatches


@needs_llama_cpp
def test_another_vocabulary_gets_the_same_text_in_its_own_tokens(opened):
    model, query = tiny.language_model(vocab_size=280), plain.queries()[1]
    model.tokenizer = trained_tokenizer(plain.PASSAGE, 280)
    with opened(tiny_gguf(model, "other.gguf")) as (backend, notes):
        (reply,) = backend.answer([query], plain.prompter(), Decoding(1))
    assert backend.capabilities == {"scores", "ranks", "samples"}
    assert "another vocabulary" in notes[0] and "another vocabulary" in backend.mismatches[0]
    assert reply.greedy == plain.completion(model, query.prompt, 1)
    plain.check_scores(model, query, reply.scores)
