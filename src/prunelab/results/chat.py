"""What `probe` returns on tool calls and thinking."""

from typing import Any

from prunelab.results.base import ClusteredDifference, EmptyRate, Rate, Result


class ToolCall(Result):
    name: str
    arguments: dict[str, Any] | None  # None if they cannot be read
    valid: bool  # whether it names a tool that was offered, with arguments that follow its schema


def call_outcome(expected: list[ToolCall], made: list[ToolCall], *, is_same_text: bool) -> str:
    """Compare a reply's calls with the original's. Calls in one reply may come in any order."""
    if not expected:
        return "needless call" if made else "no call in either"
    if sorted(call.name for call in made) != sorted(call.name for call in expected):
        return "another tool" if made else "no call"
    # Arguments that cannot be read, as in a reply that was cut, are equal only if the texts are.
    is_comparable = is_same_text or all(call.arguments is not None for call in expected)
    if is_comparable and all(made.count(call) == expected.count(call) for call in expected):
        return "same call"
    return "other arguments" if all(call.valid for call in made) else "invalid arguments"


class PairedShare(Result):
    """One share for each model, on the same items."""

    dense: Rate
    pruned: Rate
    drop: ClusteredDifference  # the original's less the other's


class ToolCallFigures(Result):
    """All but the last are shares of the prompts on which the original calls a tool."""

    same_tool: Rate | EmptyRate
    dense_valid: Rate | EmptyRate
    valid: Rate | EmptyRate  # the same tool, with arguments that follow its schema
    same_call: Rate | EmptyRate  # the same tool, with equal arguments
    needless: Rate | EmptyRate  # calls on the other prompts


class ThinkingFigures(Result):
    dense_tokens: float  # the median length of the reasoning
    pruned_tokens: float
    length_ratio: tuple[float, float, float] | None  # the geometric mean over the items, and its 95% interval
    looping: PairedShare
    unended: PairedShare  # This includes the replies that loop.

    @property
    def sentence(self) -> str:
        unended = self.unended
        return (
            f"It thinks for a median of {self.pruned_tokens:,.0f} tokens, and the original for "
            f"{self.dense_tokens:,.0f}. {unended.pruned.count} of its {unended.pruned.total} replies never end "
            f"({self.looping.pruned.count} in a loop), and {unended.dense.count} of the original's."
        )
