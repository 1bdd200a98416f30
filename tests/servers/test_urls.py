"""Addresses, keys, and servers that fail."""

import asyncio
import socket
import threading
import traceback
from dataclasses import replace

import pytest

from prunelab.errors import InputError, RunError
from prunelab.evaluate.backend import Decoding
from prunelab.probe.servers import client
from prunelab.probe.servers.opening import describe
from prunelab.specs.probing import ServerSettings, check_url
from tests.servers import plain
from tests.servers.stand_ins import KEY, MISSING, chat_only, listening

pytestmark = pytest.mark.slow

SETTINGS = ServerSettings()


class Stopped(BaseException):
    pass


@pytest.fixture
def server():
    with listening(chat_only()) as server:
        yield server


def ask(backend, count=1):
    return backend.answer([replace(plain.queries()[0], listed=None)] * count, plain.prompter(), Decoding(4))


def failing(server, *answers):
    """It gives these answers, and then works again."""
    waiting, works = list(answers), server.answer
    server.answer = lambda *request: waiting.pop(0) if waiting else works(*request)
    server.requests.clear()


@pytest.mark.parametrize(
    "url",
    ["http://me:secret@localhost/v1", "http://localhost/v1?key=secret", "http://me:secret/x@localhost", "http://"],
)
def test_a_url_that_may_hold_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(ValueError, match="A server's URL") as caught:
        check_url(url)
    assert "secret" not in str(caught.value)
    check_url("https://[::1]:8000/v1#org/model@main?")


def test_every_spelling_of_an_address_is_one_model(server):
    endings = ["", "/", "/v1", "/v1/", "/v1/chat/completions", "#tiny", "/v1#tiny:latest"]
    served, *others = (describe(server.url + each, SETTINGS) for each in endings)
    assert others == [served] * 6
    assert served.label == f"tiny:latest at 127.0.0.1:{server.server_port}"
    assert (served.method, served.reusable) == ("server", False)


def test_one_of_several_models_must_be_named(server, opened):
    server.answer = chat_only(models=["org/small", "large"])
    with pytest.raises(InputError, match=r"several models: org/small, large.*URL#org/small"):
        describe(server.url, SETTINGS)
    with pytest.raises(InputError, match="Did you mean 'large'"):
        describe(f"{server.url}#larg", SETTINGS)
    assert len({describe(f"{server.url}#{each}", SETTINGS).fingerprint for each in ("org/small", "large")}) == 2
    with opened(f"{server.url}#large") as (backend, _):
        ask(backend)
    assert server.requests[-1][1]["model"] == "large"


@pytest.mark.parametrize(
    ("answer", "message"),
    [(MISSING, "not an OpenAI"), ((200, b"<html>"), "not an OpenAI"), ((200, {"data": None}), "serves no model")],
)
def test_what_is_not_an_api_is_refused(server, answer, message):
    server.answer = lambda *_: answer
    with pytest.raises(InputError, match=message):
        describe(server.url, SETTINGS)


def test_an_absent_server_is_not_waited_for():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"Cannot reach.*1 try"):
            describe(f"http://127.0.0.1:{closed.getsockname()[1]}", SETTINGS)


def test_no_redirect_is_followed_and_no_proxy_sees_loopback(server, monkeypatch):
    with listening(chat_only()) as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        failing(server, (307, {}, ("Location", f"{elsewhere.url}/v1/models")))
        with pytest.raises(InputError, match="follows no redirect"):
            describe(server.url, SETTINGS)
    assert elsewhere.requests == []


@pytest.mark.parametrize("status", [401, 400, 500])
def test_the_key_is_sent_and_never_shown(server, status, opened, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the other one")
    monkeypatch.setenv("PRUNELAB_API_KEY", f"{KEY}\n")
    server.answer = chat_only(f"It is {KEY}")
    with opened(server.url, retries=0) as (backend, _):
        assert ask(backend)[0].greedy.text == "It is [key]"
        failing(server, (status, {"error": {"message": f"{'x' * 280} {KEY}"}}))
        with pytest.raises(RunError, match=f"HTTP {status}") as caught:
            ask(backend)
    assert server.requests[-1][2]["Authorization"] == f"Bearer {KEY}"
    assert KEY[:10] not in "".join(traceback.format_exception(caught.value))


def test_another_services_key_is_never_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    describe(server.url, SETTINGS)
    assert server.requests
    assert not any(KEY in str(dict(headers)) for _, _, headers, *_ in server.requests)


def test_a_key_that_cannot_be_sent_is_not_shown(server, monkeypatch):
    monkeypatch.setenv("PRUNELAB_API_KEY", "secret\nlines")
    with pytest.raises(InputError, match="PRUNELAB_API_KEY holds") as caught:
        describe(server.url, SETTINGS)
    assert "secret" not in str(caught.value)


def test_passing_failures_are_retried_within_bounds(server, opened, monkeypatch):
    waits, sleep = [], asyncio.sleep
    with opened(server.url, retries=3) as (backend, _):
        monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0, seconds and waits.append(seconds)))
        failing(server, (503, {}), None, (429, {}, ("Retry-After", "86400")))
        assert ask(backend)[0].greedy.text == "Paris"
        assert waits[0] < waits[1] < waits[2] == client.MAX_WAIT
        failing(server, *[(502, b"Bad gateway")] * 4)
        with pytest.raises(RunError, match=r"HTTP 502 \(4 tries\): Bad gateway"):
            ask(backend)
        failing(server, (400, {"error": "no"}))
        with pytest.raises(RunError, match=r"HTTP 400 \(1 try\): no"):
            ask(backend)
        failing(server, (200, {"choices": []}))
        with pytest.raises(RunError, match="not in the OpenAI form"):
            ask(backend)


def test_a_busy_server_is_not_taken_for_a_limited_one(server, opened):
    works = server.answer
    server.answer = lambda path, *rest: (503, {}) if path == "/v1/completions" else works(path, *rest)
    with pytest.raises(RunError, match="HTTP 503"), opened(server.url):
        pass


def test_a_silent_server_times_out(server):
    released = threading.Event()
    server.answer = lambda *_: released.wait() and None
    with pytest.raises(InputError, match=r"did not reply within 0.05 s \(2 tries\).*--timeout"):
        describe(server.url, ServerSettings(timeout=0.05, retries=1))
    released.set()


def test_requests_run_together_and_are_abandoned_on_a_stop(server, opened):
    released, caller = threading.Event(), threading.current_thread()

    def check_stop():
        assert threading.current_thread() is caller
        if len(server.requests) >= 3:
            raise Stopped

    with opened(server.url, concurrency=3) as (backend, _):
        server.requests.clear()
        server.answer = lambda *_: released.wait() and None
        backend.client.check_stop = check_stop
        with pytest.raises(Stopped):
            ask(backend, 10)
    released.set()
    assert len(server.requests) == 3


async def test_it_works_inside_a_running_event_loop(server):
    assert describe(server.url, SETTINGS).method == "server"
