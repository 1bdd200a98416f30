"""The one loop that generates text: in batches, with progress, and resumable."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.data.chat import Message
from prunelab.data.questions.reading import Question
from prunelab.evaluate.backend import Query
from prunelab.evaluate.prompts import Prompter
from prunelab.files import Json
from prunelab.hardware.devices import retry_on_oom
from prunelab.progress import Progress

T = TypeVar("T")


def generate_in_batches(
    generate: Callable[[slice], list[T]],
    count: int,
    batch_size: int,
    progress: Progress,
    stage: str,
    *,
    remedy: str = "Use shorter prompts.",
    batch_end: Callable[[int, int], int] = operator.add,
    after_batch: Callable[[list[T]], None] = lambda results: None,
    checkpoints: Checkpoints = NOT_KEPT,
    saved_as: type[list[T]] = list,
    skipped: int = 0,
) -> list[T]:
    """Return a result for each of `count` examples, from calls of `generate` on consecutive slices of them.

    `batch_end(start, batch_size)` may end a batch early. If memory runs out, the loop goes on with half the batch
    size, and at 1 it fails with `remedy`. Each batch is saved in `checkpoints`, and read back as `saved_as` on a
    resume. `after_batch` gets all results so far. The progress counts `skipped` other examples as done.
    """
    results: list[T] = []

    def finish(size: int) -> None:
        while (start := len(results)) < count:
            progress.stage(stage, skipped + start, skipped + count)
            batch = slice(start, batch_end(start, size))
            results.extend(checkpoints.remembered(str(start), saved_as, partial(generate, batch)))
            after_batch(results)

    retry_on_oom(finish, batch_size, progress.note, remedy)
    return results


def short_answer_query(prompter: Prompter, question: Question) -> Query:
    return Query(question.id, question.passage, prompter.text(question))


def chat_query(prompter: Prompter, name: str, messages: Sequence[Message], tools: Sequence[Json] = ()) -> Query:
    # Each is its own passage: long outputs that shared a row of the KV cache would all be read for every token.
    return Query(name, name, prompter.rendered(messages, tools), messages=messages, tools=tools)
