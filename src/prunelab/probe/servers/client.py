"""JSON over HTTP, with time-outs and bounded retries, from a caller that must stay free to stop."""

import asyncio
import ipaddress
import json
import random
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, Self, TypeVar

import httpx

from prunelab.errors import InputError, RunError, shortened
from prunelab.files import Json
from prunelab.specs.probing import KEY_VARIABLE, ServerSettings

T = TypeVar("T")
R = TypeVar("R")

FIRST_WAIT = 0.5
LONGEST_WAIT = 30.0
CONNECT_TIMEOUT = 10.0
TICK = 0.05
SHORTEST_SECRET = 16  # a stand-in key such as "EMPTY" may be part of a model's honest reply
TOO_LONG = ("context size", "context length", "maximum model length", "too long")
MORE_CONTEXT = "Use shorter prompts or a smaller --max-new-tokens, or serve the model with a larger context."


class RefusedError(RunError):
    """The server answered, but not with what was asked for."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Requests run on an event loop, where they can be cancelled, and in a thread, apart from a notebook's loop."""

    def __init__(
        self, origin: str, key: str, settings: ServerSettings, check_alive: Callable[[], None] = lambda: None
    ) -> None:
        self.origin, self.settings = origin, settings
        self._key, self._check_alive, self._has_answered = key, check_alive, False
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
            raise InputError(
                f"Cannot connect to {origin} ({type(error).__name__}). Check the URL and the proxy variables."
            ) from None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait(self._close())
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

    def wait(self, work: Coroutine[Any, Any, T], after_step: Callable[[], None] = lambda: None) -> T:
        """If `after_step` raises, the work is cancelled and its connections are closed."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while True:
                is_done = futures.wait([future], TICK).done
                after_step()
                if is_done:
                    return future.result()
        finally:
            future.cancel()

    async def post(self, path: str, body: Json) -> Json:
        return await self.request(path, body, self.settings.retries)

    async def attempt(self, path: str, body: Json | None = None) -> Json | None:
        """A trial, which gives None if the server cannot do this. A busy or silent server is still an error."""
        try:
            return await self.request(path, body, min(self.settings.retries, 1))
        except RefusedError as error:
            if is_transient(error.status) and error.status != 500:
                raise
            return None

    async def request(self, path: str, body: Json | None, retries_of_500: int) -> Json:
        """A GET if there is no body. llama.cpp answers 500 to what it does not understand, so trials give up sooner."""
        tries = 0
        while True:
            tries, asked_wait = tries + 1, 0.0
            try:
                async with asyncio.timeout(self.settings.timeout):
                    response = await self._http.request("GET" if body is None else "POST", path, json=body)
            except (httpx.HTTPError, TimeoutError) as error:
                self._check_alive()
                is_absent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not self._has_answered
                if is_absent or tries > self.settings.retries:
                    raise self._silence(error, tries) from None
            else:
                self._has_answered, status = True, response.status_code
                if response.is_success:
                    return self._parsed(response, path)
                if not is_transient(status) or tries > (retries_of_500 if status == 500 else self.settings.retries):
                    raise RefusedError(self._refusal(response, path, tries), status)
                with suppress(ValueError):
                    asked_wait = float(response.headers.get("Retry-After", ""))
            backoff = FIRST_WAIT * 2 ** (tries - 1) * random.uniform(1, 1.25)
            await asyncio.sleep(min(LONGEST_WAIT, max(backoff, asked_wait)))

    def _parsed(self, response: httpx.Response, path: str) -> Json:
        text = response.content.decode(errors="replace")
        with suppress(ValueError):
            if isinstance(value := json.loads(self._hidden(text) if len(self._key) >= SHORTEST_SECRET else text), dict):
                return value
        raise RefusedError(f"{self.origin}{path} did not answer in JSON. Check that the URL is the server's API.", 200)

    def _silence(self, error: Exception, tries: int) -> RunError:
        if isinstance(error, TimeoutError):
            return RunError(
                f"{self.origin} did not reply within {self.settings.timeout:g} s ({_count(tries)}). "
                "Raise --timeout, or lower --concurrency."
            )
        cause = self._hidden(str(error)).rstrip(".") or type(error).__name__
        return RunError(
            f"Cannot reach {self.origin}: {cause} ({_count(tries)}). Check the URL, and that the server is running."
        )

    def _refusal(self, response: httpx.Response, path: str, tries: int) -> str:
        status = response.status_code
        if status in (401, 403):  # the body is left out: some servers repeat a part of the key
            what = "refused the key" if self._key else "needs a key"
            return f"{self.origin} {what} (HTTP {status}). Put its key in the environment variable {KEY_VARIABLE}."
        if 300 <= status < 400:
            return f"{self.origin} redirects {path} elsewhere, and prunelab follows no redirect. Give the final URL."
        said = shortened(self._hidden(_message(response))).rstrip(".")
        if any(words in said.casefold() for words in TOO_LONG):
            return f"A prompt is too long for {self.origin}: {said}. {MORE_CONTEXT}"
        remedy = "Lower --concurrency or raise --retries, and see" if is_transient(status) else "See"
        return f"{self.origin}{path} answered HTTP {status} ({_count(tries)}): {said}. {remedy} the server's log."

    def _hidden(self, text: str) -> str:
        if self._key:
            in_json = json.dumps(self._key)[1:-1]
            for spelling in (self._key, in_json, in_json.replace("/", "\\/")):
                text = text.replace(spelling, "[key]")
        return text


async def in_lanes(jobs: Sequence[T], work: Callable[[T, int], Awaitable[R]], lanes: int) -> list[R]:
    """Each lane takes one job after another. The first failure cancels the rest."""
    waiting, results = iter(enumerate(jobs)), {}

    async def run(lane: int) -> None:
        for place, job in waiting:
            results[place] = await work(job, lane)

    try:
        async with asyncio.TaskGroup() as group:
            for lane in range(lanes):
                group.create_task(run(lane))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[place] for place in range(len(jobs))]


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _count(tries: int) -> str:
    return "1 try" if tries == 1 else f"{tries} tries"


def _message(response: httpx.Response) -> str:
    try:
        said = response.json()
    except ValueError:
        return response.text
    for field in ("error", "detail", "message"):
        said = said.get(field, said) if isinstance(said, dict) else said
    return said if isinstance(said, str) else json.dumps(said)


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
