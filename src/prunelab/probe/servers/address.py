"""From a URL to the server's API and one of its models."""

import os
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from prunelab.errors import InputError, unknown_name
from prunelab.probe.servers.client import Client, RefusedError
from prunelab.specs.probing import KEY_VARIABLE, ServerSettings, check_url

ENDPOINTS = ("/chat/completions", "/completions", "/models")  # people paste these too


@dataclass(frozen=True)
class Endpoint:
    api: str  # the path of the OpenAI routes, such as /v1
    model: str
    context: int | None = None  # tokens, if the server says

    @property
    def root(self) -> str:
        """The path of the server's own routes."""
        return self.api.removesuffix("/v1")


def client_for(url: str, settings: ServerSettings) -> Client:
    try:
        check_url(url)
    except ValueError as error:
        raise InputError(str(error)) from None
    parts = urlsplit(url)
    return Client(f"{parts.scheme}://{parts.netloc.lower()}", _key(), settings)


def _key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} holds characters that cannot be part of a key. Set it again.")
    return key


async def locate(client: Client, url: str) -> Endpoint:
    parts = urlsplit(url)
    path, wanted = parts.path.rstrip("/"), unquote(parts.fragment)
    path = next((path.removesuffix(each) for each in ENDPOINTS if path.endswith(each)), path)
    paths = [path] if path.endswith("/v1") else [f"{path}/v1", path]
    for api in paths:
        try:
            listed = (await client.request(f"{api}/models", None, client.settings.retries)).get("data", ())
        except RefusedError as error:
            if error.status not in (200, 404, 405):
                raise
            continue
        if listed is None or isinstance(listed, list):  # Ollama's empty list is null
            models = {str(each["id"]): each for each in listed or [] if isinstance(each, dict) and "id" in each}
            name = _chosen(list(models), wanted, client.origin)
            context = models[name].get("max_model_len") or (models[name].get("meta") or {}).get("n_ctx")
            return Endpoint(api, name, context if isinstance(context, int) else None)
    raise InputError(
        f"{client.origin}{paths[0]}/models lists no models, so this is not an OpenAI-compatible API. "
        "Give the URL that ends in /v1."
    )


def _chosen(names: list[str], wanted: str, origin: str) -> str:
    if not names:
        raise InputError(f"{origin} serves no model. Load one there first.")
    if not wanted and len(names) > 1:
        shown = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
        raise InputError(f"{origin} serves several models: {shown}. Name one after the URL, as in URL#{names[0]}.")
    for name in (wanted or names[0], f"{wanted}:latest"):  # Ollama's default tag
        if name in names:
            return name
    raise InputError(f"{origin}: {unknown_name('model', wanted, names)}")


async def check_key(client: Client, endpoint: Endpoint) -> None:
    """llama.cpp lists its models to anyone. An empty chat needs the key, and costs nothing."""
    empty = {"model": endpoint.model, "messages": [], "max_tokens": 1}
    try:
        await client.request(f"{endpoint.api}/chat/completions", empty, retries_of_500=0)
    except RefusedError as error:
        if error.status in (401, 403):
            raise
