"""Servers on loopback: a user's own llama-server, a proxy in front of it, and models of other servers' APIs."""

import json
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import torch

from prunelab.probe.servers.process import find_program
from tests.processes import until
from tests.servers import plain

KEY = "sk-test/0123456789abcdef"
MISSING = 404, {"error": "not found"}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append(request := (self.path, body, self.headers))
        if not (answer := self.server.answer(*request)):
            self.close_connection = True
            return
        status, reply, *headers = answer
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            for name, value in [("Content-Length", len(content)), *headers]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def listening(answer):
    """`answer(path, body, headers)` gives a status, a reply and any headers, or None to drop the connection."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(64)
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def users_llama_server(file):
    """With defaults that are far from greedy."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--port {port} --api-key {KEY} -np 2 -c 512 -t 1 --repeat-penalty 2 --temp 2 --top-k 2 --mirostat 2"
    line, url = (
        [find_program("llama-server"), "-m", file, "--host", "127.0.0.1", *flags.split()],
        f"http://127.0.0.1:{port}",
    )

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.HTTPError):
            return http.get(f"{url}/health").is_success

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(line, **quiet) as process, httpx.Client(trust_env=False) as http:
        try:
            until(is_ready)
            yield url
        finally:
            process.kill()


def forwarding(url, *prefixes, **added):
    http = httpx.Client(base_url=url, trust_env=False, timeout=60, headers={"Connection": "close"})

    def answer(path, body, headers):
        if not path.startswith(prefixes):
            return MISSING
        key = {"Authorization": headers["Authorization"]}
        response = http.post(path, json=body | added, headers=key) if body else http.get(path, headers=key)
        return response.status_code, response.content

    return answer


def vllm(model, without=(), most=20, context=300):
    """`without` names routes that it lacks and fields that it ignores."""
    tokenizer = model.tokenizer

    def answer(path, body, _):
        body = {key: value for key, value in (body or {}).items() if key not in without}
        if path == "/v1/models":
            return 200, {"data": [{"id": "tiny", "max_model_len": context}]}
        if path in without:
            return MISSING
        if path == "/tokenize":
            if "messages" in body:
                return 200, {
                    "tokens": tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]
                }
            return 200, {"tokens": tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])}
        if path == "/detokenize":
            return 200, {"prompt": tokenizer.decode(body["tokens"])}
        if path != "/v1/completions":
            return MISSING
        if isinstance(body.get("logit_bias"), list) or body.get("logprobs", 0) > most:
            return 400, {"error": {"message": "invalid request"}}
        prompt = tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        if len(prompt) + body["max_tokens"] > context:
            return 400, {"error": {"message": f"This model's maximum context length is {context} tokens."}}
        return 200, _vllm_completion(model, prompt, body)

    return answer


def _vllm_completion(model, prompt, body):
    assert body["repetition_penalty"] == 1 and body["top_k"] == -1
    reply, text, ended, draws = [], "", False, torch.Generator().manual_seed(body.get("seed", 0))
    while len(reply) < body["max_tokens"] and not ended:
        row = plain.log_probs(model, prompt + reply)[-1]
        for token, bias in body.get("logit_bias", {}).items():
            row[int(token)] += bias
        reply.append(int(row.exp().multinomial(1, generator=draws) if body["temperature"] else row.argmax()))
        text = model.tokenizer.decode(reply, skip_special_tokens=True)
        stops = [text.index(each) for each in body.get("stop", []) if each in text]
        text, ended = text[: min(stops, default=None)], bool(stops) or reply[-1] == plain.END
    whole, table = prompt + reply, plain.log_probs(model, prompt + reply)

    def name(token):
        return f"token_id:{token}" if body.get("return_tokens_as_token_ids") else model.tokenizer.decode([token])

    def listed(at, count):
        row = table[at - 1].tolist()
        return {each: row[each] for each in [whole[at], *table[at - 1].argsort(descending=True)[:count].tolist()]}

    def ranked(at):
        row, own = table[at - 1], listed(at, body["prompt_logprobs"])
        return {each: {"logprob": value, "rank": int((row >= value).sum())} for each, value in own.items()}

    echoed = model.tokenizer.decode(prompt) if body.get("echo") else ""
    choice = {"text": echoed + text, "finish_reason": "stop" if ended else "length", "logprobs": None}
    if "logprobs" in body:
        places = range(0 if body.get("echo") else len(prompt), len(whole))
        choice["logprobs"] = {
            "tokens": [name(whole[at]) for at in places],
            "token_logprobs": [float(table[at - 1, whole[at]]) if at else None for at in places],
            "top_logprobs": [
                {name(k): v for k, v in listed(at, body["logprobs"]).items()} if at else None for at in places
            ],
        }
    if "prompt_logprobs" in body:
        choice["prompt_logprobs"] = [None, *map(ranked, range(1, len(prompt)))]
    return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(reply)}}


def chat_only(says='Paris" of course', continues=True, context=4096, models=("tiny:latest",), **message):
    """A word is a token. It puts a template round any prompt, and cuts a long one in silence."""

    def answer(path, body, _):
        if path == "/v1/models":
            return 200, {"data": [{"id": each} for each in models]}
        if path == "/v1/completions":
            if not isinstance(body["prompt"], str):
                return 400, {"error": {"message": "cannot unmarshal array into field prompt of type string"}}
            return 200, {"choices": [{"text": says, "finish_reason": "stop"}], "usage": {"prompt_tokens": 9}}
        if path != "/v1/chat/completions":
            return 404, b"404 page not found"
        if not body["messages"]:
            return 400, {"error": {"message": "[] is too short - 'messages'"}}
        is_open = continues and body["messages"][-1]["role"] == "assistant"
        read = sum(len(each["content"].split()) + 5 for each in body["messages"]) + (-2 if is_open else 3)
        choice = {"message": {"role": "assistant", "content": says} | message, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": min(read, context), "completion_tokens": 1}}

    return answer
