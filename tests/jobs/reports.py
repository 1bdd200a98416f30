"""What a job's result must look like on its page."""

import prunelab
from prunelab.report.formats import write_report
from prunelab.report.text import as_markdown


def paragraphs_of(result):
    """Of its Markdown report, after the title."""
    return write_report(prunelab.open_run(result["path"]), form="md")[0].read_text().split("\n\n")[1:]


def assert_warnings_lead_the_report(result):
    paragraphs, warnings = paragraphs_of(result), list(map(as_markdown, result["warnings"]))
    assert paragraphs[: len(warnings)] == [f"Warning: {each}" for each in warnings]
    assert [each for each in warnings if f"Note: {each}" in paragraphs] == []
