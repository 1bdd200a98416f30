"""What the replies say of tool calls, of thinking, and of prompts with known answers."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from prunelab.results.chat import PairedShare, ThinkingFigures, ToolCallFigures
from prunelab.results.probe import FreeReply, OpenAnswer, PromptRow
from prunelab.stats import clustered_difference, paired_ratio, share_of, share_or_empty

OTHER_TOOL = ("no call", "another tool")
Reply = FreeReply | OpenAnswer


def paired_share(dense: Sequence[object], pruned: Sequence[object], clusters: Sequence[str]) -> PairedShare:
    before, after = list(map(bool, dense)), list(map(bool, pruned))
    drop = clustered_difference(np.subtract(before, after, dtype=int), clusters)
    return PairedShare(dense=share_of(before, clusters), pruned=share_of(after, clusters), drop=drop)


def right_answers(rows: Sequence[PromptRow]) -> PairedShare | None:
    if not (rows := [row for row in rows if row.answers]):
        return None
    return paired_share([row.dense.right for row in rows], [row.pruned.right for row in rows], [row.id for row in rows])


def tool_call_figures(rows: Sequence[PromptRow]) -> ToolCallFigures:
    # A model that never calls would agree with itself everywhere, so only the original's calls count.
    calling = [row for row in rows if row.dense.calls]
    # Prompts that are cut from one log may go wrong together.
    logs = [next(turn["content"] for turn in row.messages if turn["role"] == "user") for row in calling]
    same_tool = [row.outcome not in OTHER_TOOL for row in calling]
    valid = [same and _all_valid(row.pruned) for same, row in zip(same_tool, calling, strict=True)]
    return ToolCallFigures(
        same_tool=share_or_empty(same_tool, logs),
        dense_valid=share_or_empty([_all_valid(row.dense) for row in calling], logs),
        valid=share_or_empty(valid, logs),
        same_call=share_or_empty([row.outcome == "same call" for row in calling], logs),
        needless=share_or_empty([bool(row.pruned.calls) for row in rows if not row.dense.calls]),
    )


def _all_valid(reply: FreeReply) -> bool:
    return all(call.valid for call in reply.calls or [])


def tool_call_verdict(figures: ToolCallFigures) -> str:
    if not (total := figures.same_call.total):
        return "The original calls no tool in a form that can be read, so tool calls could not be compared."
    verdict = (
        f"Where the original calls a tool ({total} prompts), it calls the same one in {figures.same_tool.count}, "
        f"with valid arguments in {figures.valid.count} and equal ones in {figures.same_call.count}."
    )
    if needless := figures.needless.count:
        return f"{verdict} It also calls one in {needless} of the other {figures.needless.total}."
    return verdict


def thinking_figures(
    dense: Sequence[Reply], pruned: Sequence[Reply], clusters: Sequence[str]
) -> ThinkingFigures | None:
    if dense[0].reasoning_tokens is None:
        return None
    before, after = ([reply.reasoning_tokens or 0 for reply in side] for side in (dense, pruned))
    ratio = None
    if len(before) > 1:
        ratio = (1.0, 1.0, 1.0) if before == after else paired_ratio(np.add(after, 1), np.add(before, 1))
    return ThinkingFigures(
        dense_tokens=median(before),
        pruned_tokens=median(after),
        length_ratio=ratio,
        looping=paired_share([reply.loops for reply in dense], [reply.loops for reply in pruned], clusters),
        unended=paired_share([not reply.ended for reply in dense], [not reply.ended for reply in pruned], clusters),
    )
