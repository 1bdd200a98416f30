"""The backend for a server that puts its own template round every prompt. It gives text, and nothing else."""

from collections.abc import Callable, Sequence
from typing import Self

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.files import Json
from prunelab.probe.backends.base import Capability, Completion, Decoding, Followed, Query, Reference, Reply
from prunelab.probe.prompts import ENDS_OF_ANSWER, Prompter
from prunelab.probe.servers.address import Endpoint
from prunelab.probe.servers.backend import short_answer
from prunelab.probe.servers.client import Client, in_lanes
from prunelab.probe.servers.completions import GREEDY, NO_DEFAULTS, prompt_tokens
from prunelab.probe.servers.dialect import parsing_reply, require_room

# Each server has its own names for these. A strict one refuses them, and is then asked with fewer.
NO_PENALTY = NO_DEFAULTS | {"repeat_penalty": 1, "dry_multiplier": 0, "xtc_probability": 0, "mirostat": 0}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
EXTRAS: tuple[Json, ...] = (NO_PENALTY | NO_THINKING | {"reasoning_effort": "none"}, NO_PENALTY | NO_THINKING, {})
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
QUESTION: Message = {"role": "user", "content": "a"}
BEGUN: Message = {"role": "assistant", "content": "a a a a"}
BEGUN_TOKENS = (3, 4)  # one fewer if the template's last space joins the first letter; more if the turn is closed


class ChatBackend:
    capabilities: frozenset[Capability] = frozenset()
    batches_queries = True

    def __init__(self, client: Client, endpoint: Endpoint, extras: Json, note: Callable[[str], None]) -> None:
        self.client, self.path, self.note = client, f"{endpoint.api}/chat/completions", note
        self.common = {"model": endpoint.model, "max_tokens": 1} | GREEDY | extras
        self.continuing: Json | None = None  # what makes the server go on with a begun reply
        self.mismatches: list[str] = []
        self._has_thought = False

    @classmethod
    async def found(cls, client: Client, endpoint: Endpoint, prompter: Prompter, note: Callable[[str], None]) -> Self:
        for extras in EXTRAS:
            server = cls(client, endpoint, extras, note)
            if await client.attempt(server.path, server.common | {"messages": [QUESTION]}):
                break
        read = await server.count(QUESTION["content"])  # raises with the server's reason, if it took none of them
        for options in ({}, CONTINUE) if read else ():
            reply = await client.attempt(server.path, server.common | {"messages": [QUESTION, BEGUN]} | options)
            if (prompt_tokens(reply or {}) or 0) - (read or 0) in BEGUN_TOKENS:
                server.continuing = options
                break
        dense = len(prompter.encode([prompter.conversation([QUESTION["content"]])])[0])
        # Its count of tokens is all that it shows of its template, and may leave out a BOS.
        if read and prompter.tokenizer.chat_template and abs(read - dense) > 1:
            server.mismatches.append(
                f"its chat template makes a one-word chat {read} tokens long, and the original's makes it {dense}"
            )
        note(server._description())
        return server

    def _description(self) -> str:
        begun = "It continues a begun reply."
        if self.continuing is None:
            begun = "It was not seen to continue a begun reply, so it writes each reply from the start."
        return (
            "The server puts its own chat template round each prompt, and may keep a repetition penalty of "
            f"its own. {begun} Only its text can be measured."
        )

    async def count(self, text: str) -> int | None:
        body = self.common | {"messages": [{"role": "user", "content": text}]}
        return prompt_tokens(await self.client.post(self.path, body))

    def answer(
        self,
        queries: Sequence[Query],
        prompter: Prompter,
        decoding: Decoding,
        after_step: Callable[[], None] = lambda: None,
    ) -> list[Reply]:
        async def answer_one(query: Query, lane: int) -> Reply:
            greedy = await self._say(query.messages, prompter, decoding)
            return Reply(greedy, await self._say(query.listed_messages, prompter, decoding) if query.listed else None)

        had_thought = self._has_thought
        replies = self.client.wait(in_lanes(queries, answer_one, self.client.settings.concurrency), after_step)
        if self._has_thought and not had_thought:
            self.note("The served model thinks before it answers, which uses up its tokens. Turn that off there.")
        return replies

    async def _say(self, messages: Sequence[Message], prompter: Prompter, decoding: Decoding) -> Completion:
        if not messages:
            raise RunError(f"{self.client.origin} takes only chats, and this prompt is not one. Use another server.")
        begun = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
        options: Json = {"messages": list(messages), "max_tokens": decoding.budget}
        is_continued = bool(begun) and self.continuing is not None
        if is_continued:
            options |= self.continuing or {}
        elif messages[-1]["role"] == "assistant":  # it needs room to write that beginning itself
            options = {"messages": list(messages[:-1]), "max_tokens": decoding.budget + prompter.lengths([begun])[0]}
        reply = await self.client.post(self.path, self.common | options)
        with parsing_reply(self.client.origin):
            choice = reply["choices"][0]
            text, ended = choice["message"]["content"] or "", choice["finish_reason"] != "length"
            self._has_thought |= any(choice["message"].get(field) for field in ("reasoning", "reasoning_content"))
            require_room(ended, (reply.get("usage") or {}).get("completion_tokens"), options["max_tokens"])
        is_repeated = bool(begun) and text.lstrip().startswith(begun)
        if is_repeated:
            text = text.lstrip().removeprefix(begun)
        if decoding.free:
            return Completion(text, ended)
        if begun and not (is_continued or is_repeated):  # no quote is open, so a quote does not end the answer
            return short_answer(text.lstrip(), ended, "\n")
        return short_answer(text, ended, ENDS_OF_ANSWER)

    def teacher_force(
        self, references: Sequence[Reference], budget: int, after_step: Callable[[], None] = lambda: None
    ) -> list[Followed]:
        raise NotImplementedError("A chat server gives no distributions.")
