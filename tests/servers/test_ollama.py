"""The real Ollama, on loopback and with a home of its own: our Modelfile in it, and the probe through it."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

import prunelab
from prunelab.errors import InputError
from prunelab.exports.gguf.modelfile import modelfile
from prunelab.report.jobs.items import read_items
from tests import tiny
from tests.gguf_files import tiny_gguf
from tests.processes import until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("ollama") and os.environ.get("PRUNELAB_REQUIRE_OLLAMA") != "1", reason="needs ollama on PATH"
    ),
]
CONTEXT = 512
SCHEMA = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": name, "description": "Look", "parameters": SCHEMA}} for name in "ab"]
CALLS = [{"type": "function", "function": {"name": name, "arguments": {"city": "Oslo"}}} for name in "ab"]
SYSTEM, USER, ASSISTANT, RESULT = (
    {"role": role, "content": f"{role} text"} for role in ("system", "user", "assistant", "tool")
)
CALLING = {"role": "assistant", "content": "", "tool_calls": CALLS}
CHATS = [[USER], [SYSTEM, USER, ASSISTANT, USER, ASSISTANT, USER]]
TOOL_CHATS = [
    [SYSTEM, USER],
    [USER, CALLING, RESULT, RESULT],
    [USER, CALLING | ASSISTANT, RESULT, RESULT, ASSISTANT, USER],
]


class Ollama:
    def __init__(self, url, environment):
        self.url, self.environment = url, environment
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=120)

    def create(self, name, file="Modelfile"):
        subprocess.run(["ollama", "create", name, "-f", file], env=self.environment, check=True, capture_output=True)

    def with_template(self, name, template, model=None):
        """Create a tiny model with this chat template, and return its tokenizer and its capabilities."""
        model = model or tiny.language_model()
        tiny_gguf(tiny.language_model(), Path("a.gguf"))
        Path("Modelfile").write_text(modelfile(model.module, tokenizer := tiny.tokenizer(template), "a.gguf"))
        self.create(name)
        return tokenizer, self.http.post("/api/show", json={"model": name}).json()["capabilities"]

    def rendered(self, name, messages, **options):
        body = {"model": name, "messages": messages, "stream": False, "_debug_render_only": True, "truncate": False}
        return self.http.post("/api/chat", json=body | options).json()["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path_factory.mktemp("ollama")), "OLLAMA_HOST": address}
    environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    server = Ollama(f"http://{address}", environment)

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.HTTPError):
            return server.http.get("/api/version").is_success

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ollama", "serve"], env=environment, **quiet) as process, server.http:
        try:
            until(is_ready)
            yield server
        finally:
            process.terminate()


def by_jinja(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def with_compact_json(text):
    """Go writes JSON without spaces."""
    return re.sub(r'(["}\]][:,]) ', r"\1", text)


@pytest.mark.parametrize(
    ("name", "can"),
    [
        ("Qwen-Qwen3-0.6B", {"tools", "thinking"}),
        ("Qwen-Qwen2.5-7B-Instruct", {"tools"}),
        ("ibm-granite-granite-4.0", {"tools"}),
        ("google-gemma-2-2b-it", set()),
    ],
)
def test_the_modelfile_writes_what_the_chat_template_does(name, can, ollama, real_templates):
    tokenizer, capabilities = ollama.with_template("chat", real_templates[name])
    assert set(capabilities) == {"completion"} | can
    for think in [False, True] if "thinking" in can else [False]:
        for chat in CHATS if "gemma" not in name else [each[-5:] for each in CHATS]:
            expected = by_jinja(tokenizer, chat, enable_thinking=think).removeprefix(tokenizer.bos_token)
            assert ollama.rendered("chat", chat, think=think) == expected
        for chat in TOOL_CHATS if "tools" in can else []:
            expected = by_jinja(tokenizer, chat, tools=TOOLS, enable_thinking=think)
            got = ollama.rendered("chat", chat, think=think, tools=TOOLS)
            assert with_compact_json(got) == with_compact_json(expected)
    begun = by_jinja(tokenizer, [USER], enable_thinking=False).removeprefix(tokenizer.bos_token) + "It is"
    assert ollama.rendered("chat", [USER, ASSISTANT | {"content": "It is"}], think=False) == begun


def test_a_family_that_ollama_has_code_for_keeps_its_tools_and_thinking(ollama, real_templates):
    model = tiny.language_model()
    model.module.config.model_type = "qwen3_5_moe_text"
    tokenizer, capabilities = ollama.with_template("own", real_templates["Qwen3.5-4B"], model)
    assert {"tools", "thinking"} <= set(capabilities)
    assert ollama.rendered("own", CHATS[1], think=True) == by_jinja(tokenizer, CHATS[1], enable_thinking=True)


@pytest.fixture
def llama():
    """It writes only whole characters and no special token. Ollama drops the text around a broken character."""
    model = tiny.language_model(tie_word_embeddings=False)
    pieces = model.tokenizer.batch_decode([[token] for token in range(tiny.VOCABULARY)], skip_special_tokens=True)
    model.module.lm_head.weight[[not (piece and piece.isascii() and piece.isprintable()) for piece in pieces]] = 0
    model.save(Path("llama"))
    return "llama"


@pytest.fixture
def served(ollama, llama):
    prunelab.run({"kind": "prune", "model": llama, "device": "cpu", "out": "f16.gguf"})
    ollama.create("f16")
    return f"{ollama.url}#f16"


def test_an_unchanged_f16_model_shows_no_loss(served, ollama, llama):
    assert "PARAMETER repeat_penalty 1\n" in Path("Modelfile").read_text()
    # The probe must not depend on that: other people's Modelfiles have penalties and stop words.
    Path("Other").write_text(Path("Modelfile").read_text() + "PARAMETER repeat_penalty 1.8\nPARAMETER stop e\n")
    ollama.create("other", "Other")
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": f"Count to {n}."}) for n in range(12)))
    spec = {"kind": "probe", "model": llama, "data": ["builtin", "prompts.jsonl"], "limit": 12, "max_new_tokens": 6}
    results = prunelab.run(spec, pruned=[served, f"{ollama.url}#other"], recovery=False, device="cpu")["results"]
    assert [each["mismatches"] for each in results] == [[]] * 4
    # A random model has near ties, which float16 may break the other way.
    assert [each["divergence"]["same_reply"] >= 0.9 for each in results[2:]] == [True, True]
    items = read_items(prunelab.open_run())
    assert sum(item.dense.open.text == item.pruned.open.text for item in items) >= 0.9 * len(items)


def test_ollama_can_be_the_reference(served):
    spec = {"kind": "probe", "model": served, "pruned": served, "data": ["builtin", "general"], "limit": 4}
    result = prunelab.run(spec, max_new_tokens=4, recovery=False, device="cpu")
    questions, prompts = result["results"]
    assert (questions["drops"]["open"]["mean"], prompts["divergence"]["same_reply"]) == (0, 1)
    assert any("lengths of prompts and replies are estimated" in note for note in result["notes"])


def test_a_prompt_that_ollama_would_cut_is_refused(served, llama):
    with pytest.raises(InputError, match="OLLAMA_CONTEXT_LENGTH"):
        prunelab.run({"kind": "probe", "model": llama, "pruned": served, "suite": "context", "context": 900}, limit=1)
