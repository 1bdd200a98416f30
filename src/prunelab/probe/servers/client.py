"""Reaching a model at a URL: JSON over HTTP, with time-outs and bounded retries, for a caller that may stop."""

import asyncio
import ipaddress
import json
import os
import random
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import unquote, urlsplit

import httpx

from prunelab.errors import InputError, RunError, shortened, unknown_name
from prunelab.files import Json
from prunelab.specs.probing import KEY_VARIABLE, ServerSettings, check_url

T = TypeVar("T")
R = TypeVar("R")
StopCheck = Callable[[], None]

FIRST_WAIT = 0.5
MAX_WAIT = 30.0
CONNECT_TIMEOUT = 10.0
POLL_SECONDS = 0.05
MIN_SECRET_LENGTH = 16  # A stand-in key such as "EMPTY" may be part of a model's honest reply.
PASTED_ROUTES = ("/chat/completions", "/completions", "/models")  # People paste URLs that end in these too.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError)  # Reading a reply of the wrong form raises these.
TOO_LONG = ("context size", "context length", "maximum model length", "too long")
MORE_CONTEXT = "Use shorter prompts or a smaller --max-new-tokens, or serve the model with a larger context."


class RefusedError(RunError):
    """The server answered, but not with what was asked for."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
        # llama.cpp answers 500 to what it does not understand.
        self.is_busy = _is_transient(status) and status != 500


class BrokenTemplateError(Exception):
    """A server's chat template fails on a plain conversation."""


class Endpoint(NamedTuple):
    api: str  # This is the path of the OpenAI routes, such as /v1.
    model: str
    context: int | None = None  # It is in tokens, and None if the server does not say.
    trained_context: int | None = None  # The model could be served with this much.

    @property
    def root(self) -> str:
        """The path of the server's own routes."""
        return self.api.removesuffix("/v1")


class Client:
    """Requests run on an event loop, where they can be cancelled, and in a thread, apart from a notebook's loop.

    `check_stop` is called while the caller waits, and `check_alive` when a request gets no reply. Both may raise.
    """

    def __init__(
        self, origin: str, key: str, settings: ServerSettings, check_stop: StopCheck, check_alive: StopCheck
    ) -> None:
        self.origin, self.settings, self._key = origin, settings, key
        self.check_stop, self._check_alive = check_stop, check_alive
        self._has_answered = False
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=settings.concurrency)
        try:
            self._http = httpx.AsyncClient(
                base_url=origin,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT),
                limits=limits,
                # With a transport of its own, httpx ignores the proxy variables.
                transport=httpx.AsyncHTTPTransport(limits=limits) if _is_local(httpx.URL(origin).host) else None,
            )
        except (httpx.InvalidURL, ImportError, ValueError) as error:
            remedy = "Check the URL and the proxy variables."
            raise InputError(f"Cannot connect to {origin} ({type(error).__name__}). {remedy}") from None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _close(self) -> None:
        pending = asyncio.all_tasks() - {asyncio.current_task()}
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        await self._http.aclose()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Return the result of the work. On a stop, cancel it, which closes its connections."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while True:
                is_done = futures.wait([future], POLL_SECONDS).done
                self.check_stop()
                if is_done:
                    return future.result()
        finally:
            future.cancel()

    def map(self, work: Callable[[T, int], Awaitable[R]], jobs: Sequence[T], slots: int) -> list[R]:
        """Return `work(job, slot)` for each job. A slot takes one job after another, and a failure cancels the rest."""
        waiting = iter(enumerate(jobs))
        results = {}

        async def run_slot(slot: int) -> None:
            for index, job in waiting:
                results[index] = await work(job, slot)

        async def run_all() -> None:
            try:
                async with asyncio.TaskGroup() as group:
                    for slot in range(slots):
                        group.create_task(run_slot(slot))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

        self.wait(run_all())
        return [results[index] for index in range(len(jobs))]

    async def attempt(self, path: str, body: Json | None = None) -> Json:
        """Try a request. The reply is empty if the server cannot do this, but a busy or silent server is an error."""
        try:
            return await self.request(path, body, min(self.settings.retries, 1))
        except RefusedError as error:
            if error.is_busy:
                raise
            return {}

    async def request(self, path: str, body: Json | None = None, retries_of_500: int | None = None) -> Json:
        """POST the body, or GET if there is none. A trial passes `retries_of_500`, to give up sooner on that status."""
        tries = 0
        while True:
            tries += 1
            asked_wait = 0.0
            try:
                async with asyncio.timeout(self.settings.timeout):
                    response = await self._http.request("GET" if body is None else "POST", path, json=body)
            except (httpx.HTTPError, TimeoutError) as error:
                self._check_alive()
                is_absent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not self._has_answered
                if is_absent or tries > self.settings.retries:
                    raise RunError(self._no_reply(error, tries)) from None
            else:
                self._has_answered = True
                status = response.status_code
                if response.is_success:
                    return self._parsed(response, path)
                retries = retries_of_500 if status == 500 and retries_of_500 is not None else self.settings.retries
                if not _is_transient(status) or tries > retries:
                    raise RefusedError(self._refusal(response, path, tries), status)
                with suppress(ValueError):
                    asked_wait = float(response.headers.get("Retry-After", ""))
            backoff = FIRST_WAIT * 2 ** (tries - 1) * random.uniform(1, 1.25)
            await asyncio.sleep(min(MAX_WAIT, max(backoff, asked_wait)))

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Report a failure to read a reply as the server's fault."""
        try:
            yield
        except MALFORMED as error:
            problem = f"{self.origin} sent a reply that is not in the OpenAI form ({type(error).__name__})."
            raise RunError(f"{problem} See the server's log.") from None

    @contextmanager
    def first_choice(self, reply: Json, budget: int) -> Iterator[tuple[Json, bool]]:
        """Provide the completion in an OpenAI reply, and whether it ended by itself, for `parsing`."""
        with self.parsing():
            choice = reply["choices"][0]
            ended = choice["finish_reason"] != "length"
            require_room(ended, (reply.get("usage") or {}).get("completion_tokens"), budget)
            yield choice, ended

    def _parsed(self, response: httpx.Response, path: str) -> Json:
        text = response.content.decode(errors="replace")
        with suppress(ValueError):
            value = json.loads(self._redacted(text) if len(self._key) >= MIN_SECRET_LENGTH else text)
            if isinstance(value, dict):
                return value
        raise RefusedError(f"{self.origin}{path} did not answer in JSON. Check that the URL is the server's API.", 200)

    def _no_reply(self, error: Exception, tries: int) -> str:
        if isinstance(error, TimeoutError):
            problem = f"{self.origin} did not reply within {self.settings.timeout:g} s ({_count(tries)})."
            return f"{problem} Raise --timeout, or lower --concurrency."
        cause = self._redacted(str(error)).rstrip(".") or type(error).__name__
        return f"Cannot reach {self.origin}: {cause} ({_count(tries)}). Check the URL, and that the server is running."

    def _refusal(self, response: httpx.Response, path: str, tries: int) -> str:
        status = response.status_code
        if status in (401, 403):  # The body is left out, since some servers repeat a part of the key.
            what = "refused the key" if self._key else "needs a key"
            return f"{self.origin} {what} (HTTP {status}). Put its key in the environment variable {KEY_VARIABLE}."
        if 300 <= status < 400:
            return f"{self.origin} redirects {path} elsewhere, and prunelab follows no redirect. Give the final URL."
        message = shortened(self._redacted(_error_message(response))).rstrip(".")
        if any(words in message.casefold() for words in TOO_LONG):
            return f"A prompt is too long for {self.origin}: {message}. {MORE_CONTEXT}"
        remedy = "Lower --concurrency or raise --retries, and see" if _is_transient(status) else "See"
        return f"{self.origin}{path} answered HTTP {status} ({_count(tries)}): {message}. {remedy} the server's log."

    def _redacted(self, text: str) -> str:
        if self._key:
            in_json = json.dumps(self._key)[1:-1]
            for spelling in (self._key, in_json, in_json.replace("/", "\\/")):
                text = text.replace(spelling, "[key]")
        return text


def client_for(url: str, settings: ServerSettings, check_stop: StopCheck = lambda: None) -> Client:
    try:
        check_url(url)
    except ValueError as error:
        raise InputError(str(error)) from None
    parts = urlsplit(url)
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} holds characters that cannot be part of a key. Set it again.")
    return Client(f"{parts.scheme}://{parts.netloc.lower()}", key, settings, check_stop, check_alive=lambda: None)


async def locate(client: Client, url: str) -> Endpoint:
    """Find the API under a URL's path, and the model that its fragment names."""
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    path = next((path.removesuffix(route) for route in PASTED_ROUTES if path.endswith(route)), path)
    paths = [path] if path.endswith("/v1") else [f"{path}/v1", path]
    for api in paths:
        try:
            listed = (await client.request(f"{api}/models")).get("data", ())
        except RefusedError as error:
            if error.status not in (200, 404, 405):
                raise
            continue
        if listed is None or isinstance(listed, list):  # Ollama's empty list is null.
            models = {str(entry["id"]): entry for entry in listed or [] if isinstance(entry, dict) and "id" in entry}
            name = _choose_model(list(models), unquote(parts.fragment), client.origin)
            meta = models[name].get("meta") or {}
            lengths = (models[name].get("max_model_len") or meta.get("n_ctx"), meta.get("n_ctx_train"))
            return Endpoint(api, name, *(length if isinstance(length, int) else None for length in lengths))
    problem = f"{client.origin}{paths[0]}/models lists no models, so this is not an OpenAI-compatible API."
    raise InputError(f"{problem} Give the URL that ends in /v1.")


def _choose_model(names: list[str], wanted: str, origin: str) -> str:
    if not names:
        raise InputError(f"{origin} serves no model. Load one there first.")
    if not wanted and len(names) > 1:
        shown = ", ".join(names if len(names) <= 20 else [*names[:20], "..."])
        raise InputError(f"{origin} serves several models: {shown}. Name one after the URL, as in URL#{names[0]}.")
    for name in (wanted or names[0], f"{wanted}:latest"):  # That is Ollama's default tag.
        if name in names:
            return name
    raise InputError(f"{origin}: {unknown_name('model', wanted, names)}")


async def check_key(client: Client, endpoint: Endpoint) -> None:
    """Send an empty chat, which needs the key and costs nothing. llama.cpp lists its models to anyone."""
    empty = {"model": endpoint.model, "messages": [], "max_tokens": 1}
    try:
        await client.request(f"{endpoint.api}/chat/completions", empty, retries_of_500=0)
    except RefusedError as error:
        if error.status in (401, 403):
            raise


def require_room(ended: bool, written: int | None, budget: int) -> None:
    if not ended and written is not None and written < budget:
        raise RunError(f"The server ran out of context after {written} of {budget} new tokens. {MORE_CONTEXT}")


def _is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _count(tries: int) -> str:
    return "1 try" if tries == 1 else f"{tries} tries"


def _error_message(response: httpx.Response) -> str:
    try:
        message = response.json()
    except ValueError:
        return response.text
    for field in ("error", "detail", "message"):
        message = message.get(field, message) if isinstance(message, dict) else message
    return message if isinstance(message, str) else json.dumps(message)


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
