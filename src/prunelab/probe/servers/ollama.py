"""Ollama, through its own API. Its OpenAI routes put a template round every prompt, and keep a repetition penalty."""

from collections.abc import Sequence
from typing import ClassVar, Self

from prunelab.data.chat import Message
from prunelab.errors import InputError, RunError
from prunelab.files import Json
from prunelab.probe.servers.client import MORE_CONTEXT, Client, Endpoint, RefusedError, require_room
from prunelab.probe.servers.dialect import Dialect, Generated, ServerPrompt

# Each of these overrules the Modelfile's own.
GREEDY = {"temperature": 0, "top_k": 1, "top_p": 1, "min_p": 0, "typical_p": 1, "stop": []}
NO_PENALTY = {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
# Without the last two, it would drop the start of a long prompt in silence.
EXACT = {"stream": False, "think": False, "truncate": False, "shift": False}
CONTEXT_HINT = "For Ollama, set OLLAMA_CONTEXT_LENGTH."


class Ollama(Dialect):
    """It takes only text, and cannot be made to write a given token. So it scores no options."""

    capabilities = frozenset({"samples"})
    sampling: ClassVar[Json] = {"temperature": 1, "top_k": 0}

    @classmethod
    async def detect(cls, client: Client, endpoint: Endpoint) -> Self | None:
        server = cls(client, endpoint, {})
        return server if "modelfile" in await server.try_own_route("api/show", {}) else None

    async def _request(self, prompt: ServerPrompt, options: Json) -> Json:
        body = {"model": self.endpoint.model, "prompt": prompt, "raw": True, "options": GREEDY | NO_PENALTY | options}
        try:
            return await self.client.request(f"{self.endpoint.root}/api/generate", body | EXACT)
        except RefusedError as error:
            if MORE_CONTEXT in str(error):
                raise InputError(f"{error} {CONTEXT_HINT}") from None
            raise

    async def count_tokens(self, text: str) -> int | None:
        return (await self._request(text, {"num_predict": 1})).get("prompt_eval_count")

    async def generate(self, prompt: ServerPrompt, budget: int, slot: int, options: Json) -> Generated:
        reply = await self._request(prompt, options | {"num_predict": budget})
        with self.client.parsing():
            # It gives up on a reply that repeats one token some thirty times, and then does not call that done.
            ended = reply["done"] and reply["done_reason"] == "stop"
            if reply["done"]:
                try:
                    require_room(ended, reply.get("eval_count"), budget)
                except RunError as error:
                    raise RunError(f"{error} {CONTEXT_HINT}") from None
            return Generated(reply["response"], ended)

    async def apply_template(
        self, messages: list[Message], tools: Sequence[Json] = (), thinking: bool = False
    ) -> str | None:
        body = EXACT | {
            "messages": messages,
            "tools": list(tools),
            "_debug_render_only": True,
            "options": {"num_predict": 1},
        }
        # A model that has no thinking mode refuses to be put into it.
        for think in dict.fromkeys([thinking, False]):
            if reply := await self.try_own_route("api/chat", body | {"think": think}):
                return (reply.get("_debug_info") or {}).get("rendered_template")
        return None
