"""The backend for a server that puts its own template round every prompt. It gives text, and nothing else."""

from collections.abc import Callable, Sequence
from typing import Self

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.files import Json
from prunelab.probe.backends.base import Capability, Completion, Decoding, Followed, Query, Reference, Reply
from prunelab.probe.prompts import Prompter
from prunelab.probe.servers.backend import short_answer
from prunelab.probe.servers.client import Client, Endpoint
from prunelab.probe.servers.completions import GREEDY, NO_DEFAULTS, prompt_tokens

# Each server has its own names for these. A strict one refuses them, and is then asked with fewer.
NO_PENALTY = NO_DEFAULTS | {"repeat_penalty": 1, "dry_multiplier": 0, "xtc_probability": 0, "mirostat": 0}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
EXTRAS: tuple[Json, ...] = (NO_PENALTY | NO_THINKING | {"reasoning_effort": "none"}, NO_PENALTY | NO_THINKING, {})
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
QUESTION: Message = {"role": "user", "content": "a"}
PREFILL: Message = {"role": "assistant", "content": "a a a a"}
PREFILL_TOKENS = (3, 4)  # It is 3 if the template's last space joins the first letter. A closed turn would add more.


class ChatBackend:
    capabilities: frozenset[Capability] = frozenset()
    batches_queries = True

    def __init__(self, client: Client, endpoint: Endpoint, extras: Json, note: Callable[[str], None]) -> None:
        self.client, self.path, self.note = client, f"{endpoint.api}/chat/completions", note
        self.common = {"model": endpoint.model, "max_tokens": 1} | GREEDY | extras
        self.prefill_options: Json | None = None  # These make the server continue a prefilled reply.
        self.mismatches: list[str] = []
        self._has_thought = False

    @classmethod
    async def found(cls, client: Client, endpoint: Endpoint, prompter: Prompter, note: Callable[[str], None]) -> Self:
        for extras in EXTRAS:
            server = cls(client, endpoint, extras, note)
            if await client.attempt(server.path, server.common | {"messages": [QUESTION]}):
                break
        read = await server.count_tokens(QUESTION["content"])  # If it took none of them, this raises with its reason.
        if read:
            for options in ({}, CONTINUE):
                reply = await client.attempt(server.path, server.common | {"messages": [QUESTION, PREFILL]} | options)
                if (prompt_tokens(reply) or 0) - read in PREFILL_TOKENS:
                    server.prefill_options = options
                    break
        expected = len(prompter.encode([prompter.conversation([QUESTION["content"]])])[0])
        # Its count of tokens is all that it shows of its template, and may leave out a BOS.
        if read and prompter.tokenizer.chat_template and abs(read - expected) > 1:
            server.mismatches.append(
                f"its chat template makes a one-word chat {read} tokens long, and the original's makes it {expected}"
            )
        prefill = "It continues a prefilled reply."
        if server.prefill_options is None:
            prefill = "It was not seen to continue a prefilled reply, so it writes each reply from the start."
        note(
            "The server puts its own chat template round each prompt, and may keep a repetition penalty of "
            f"its own. {prefill} Only its text can be measured."
        )
        return server

    async def count_tokens(self, text: str) -> int | None:
        body = self.common | {"messages": [{"role": "user", "content": text}]}
        return prompt_tokens(await self.client.request(self.path, body))

    def answer(
        self,
        queries: Sequence[Query],
        prompter: Prompter,
        decoding: Decoding,
        after_step: Callable[[], None] = lambda: None,
    ) -> list[Reply]:
        async def answer_one(query: Query, slot: int) -> Reply:
            greedy = await self._generate(query.messages, prompter, decoding)
            listed = await self._generate(query.listed_messages, prompter, decoding) if query.listed else None
            return Reply(greedy, listed)

        had_thought = self._has_thought
        replies = self.client.map(answer_one, queries, self.client.settings.concurrency, after_step)
        if self._has_thought and not had_thought:
            self.note("The served model thinks before it answers, which uses up its tokens. Turn that off there.")
        return replies

    async def _generate(self, messages: Sequence[Message], prompter: Prompter, decoding: Decoding) -> Completion:
        if not messages:
            raise RunError(f"{self.client.origin} takes only chats, and this prompt is not one. Use another server.")
        prefill = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
        options: Json = {"messages": list(messages), "max_tokens": decoding.budget}
        is_continued = bool(prefill) and self.prefill_options is not None
        if is_continued:
            options |= self.prefill_options or {}
        elif messages[-1]["role"] == "assistant":  # The model needs room to write the prefill itself.
            options = {"messages": list(messages[:-1]), "max_tokens": decoding.budget + prompter.lengths([prefill])[0]}
        reply = await self.client.request(self.path, self.common | options)
        with self.client.first_choice(reply, options["max_tokens"]) as (choice, ended):
            text = choice["message"]["content"] or ""
            self._has_thought |= any(choice["message"].get(field) for field in ("reasoning", "reasoning_content"))
        if prefill and text.lstrip().startswith(prefill):
            text = text.lstrip().removeprefix(prefill)
        elif prefill and not is_continued and not decoding.free:  # No quote is open, so a quote does not end it.
            return short_answer(text.lstrip(), ended, "\n")
        return Completion(text, ended) if decoding.free else short_answer(text, ended)

    def teacher_force(
        self, references: Sequence[Reference], budget: int, after_step: Callable[[], None] = lambda: None
    ) -> list[Followed]:
        raise NotImplementedError("A chat server gives no distributions.")
