"""The tables and cells for what chat models are used for: known answers by area, tool calls and thinking."""

from prunelab.report.outline import Table
from prunelab.report.text import percent, rate_with_total, signed_change
from prunelab.results.chat import PairedShare, ThinkingFigures, ToolCallFigures

BOTH_MODELS = ["", "original", "now"]


def before_and_after(name: str, share: PairedShare | None) -> str:
    return f"{name} {share.dense.rate:.0%} → {share.pruned.rate:.0%}" if share else ""


def right_row(share: PairedShare) -> list[str]:
    now = f"{percent(share.pruned.rate, 0)}, {signed_change(share.drop)} points"
    return [f"right, of {share.dense.total} with a known answer", percent(share.dense.rate, 0), now]


def tool_call_table(title: str, figures: ToolCallFigures) -> Table:
    rows = [
        ["calls the same tool", "", rate_with_total(figures.same_tool)],
        ["  with valid arguments", rate_with_total(figures.dense_valid), rate_with_total(figures.valid)],
        ["  with equal arguments", "", rate_with_total(figures.same_call)],
        ["calls one where the original does not", "", rate_with_total(figures.needless)],
    ]
    return Table(f"{title}: tool calls, in %", BOTH_MODELS, rows)


def thinking_table(title: str, figures: ThinkingFigures) -> Table:
    ratio = "{:.2f}× [{:.2f}, {:.2f}]".format(*figures.length_ratio) if figures.length_ratio else ""
    rows = [
        ["tokens of reasoning, median", f"{figures.dense_tokens:,.0f}", f"{figures.pruned_tokens:,.0f}"],
        ["  beside the original's, item by item", "", ratio],
        ["never ends, in %", rate_with_total(figures.unended.dense), rate_with_total(figures.unended.pruned)],
        ["  stuck in a loop", rate_with_total(figures.looping.dense), rate_with_total(figures.looping.pruned)],
    ]
    return Table(f"{title}: thinking", BOTH_MODELS, rows)
