import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import prunelab
from prunelab.report.compare import compare_runs
from prunelab.report.figures import figures_of
from prunelab.report.formats import REPORT_FORMATS, write_report
from prunelab.report.runs import outline_of
from prunelab.report.terms import TERMS
from prunelab.runs.folder import all_runs
from tests.hostile import hostile_probe


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def finished(spec, **changes):
    return prunelab.open_run(prunelab.run(spec, **changes)["path"])


def test_other_peoples_text_stays_text(probe_spec, monkeypatch, tmp_path):
    run = hostile_probe(probe_spec, monkeypatch, tmp_path)
    html, markdown, table = (write_report(run, form=form)[0].read_text("utf-8-sig") for form in ("html", "md", "csv"))
    assert "\x1b" not in html + markdown + table
    for page in (Parsed(html), Parsed(MarkdownIt().enable("table").render(markdown))):
        assert "<script>x</script> | ![i](u) $a$" in page.text
        assert not page.tags & {"script", "i", "a"}
        assert all(source.startswith("data:image/png") for source in page.sources)
    rows = list(csv.DictReader(table.splitlines()))
    assert (len(rows), {row["pruned_output"][:5] for row in rows}) == (8, {"'=1+1"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["study_spec", "prune_spec", "probe_spec"])
def test_every_format_for_every_job(request, name, monkeypatch):
    run = finished(request.getfixturevalue(name))
    written = {form: write_report(run, Path(f"out.{form}"))[0].read_bytes() for form in REPORT_FORMATS}
    assert (written["png"][:4], written["pdf"][:4]) == (b"\x89PNG", b"%PDF")
    document = json.loads(written["json"])
    assert {key: document[key] for key in run.result} == run.result
    assert (document["model"], "path" in document) == (Path(run.spec.model).name, False)
    assert document["provenance"]["versions"] == run.provenance["versions"]
    page = Parsed(written["html"].decode())
    assert (f"prunelab {run.spec.kind} --model" in page.text, "versions.torch" in page.text, bool(page.sources)) == (
        True,
    ) * 3
    with pytest.raises(prunelab.InputError, match="already exists"):
        write_report(run, Path("out.html"))
    in_view = written["html"].decode().partition("<details>")[0]
    assert (in_view.count("<table"), outline_of(run.typed_result()).headline in Parsed(in_view).text) == (1, True)
    for pattern, words in TERMS.items():
        assert words in page.text or not re.search(pattern, page.text.partition("Provenance")[0]), pattern
    assert not re.search(r"\b(und|ctl|cells?)\b|Π", page.text.partition("Provenance")[0])
    assert {each.suffix for each in write_report(run, Path("figs"), "png")} == {".png"}
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    assert write_report(run, Path("~/r.md")) == [Path("home/r.md").absolute()]
    with pytest.raises(prunelab.InputError, match="There is no user nobody-here"):
        write_report(run, Path("~nobody-here/r.md"))


def test_the_figure_of_a_shrink_names_its_axes():
    (run,) = all_runs(Path(__file__).parents[1] / "stored/format-1-shrink/runs")
    size, speed = figures_of(run.typed_result())["frontier"].axes
    assert (size.get_xlabel(), speed.get_xlabel() in ("times as fast", "FLOPs left, %")) == ("size, MB", True)


def test_compare_pairs_images(study_spec):
    plain, repaired = finished(study_spec), finished(study_spec, repair="mean")
    comparison = compare_runs(plain, repaired)
    rows = {row.what: row for row in comparison.differences}
    change = repaired.result["plateau"][0]["accuracy"] - plain.result["plateau"][0]["accuracy"]
    assert (rows["plateau S=0.8"].paired.mean, rows["dense"].paired.mean) == pytest.approx((change, 0))
    assert 0 < rows["dense"].paired.high < 0.05
    assert comparison.warnings == []
    other_images = compare_runs(plain, finished(study_spec, test_size=100))
    assert (other_images.differences[0].paired, "test_size" in other_images.warnings[0]) == (None, True)


def test_compare_warns_where_text_windows_or_prompts_differ(prune_spec, probe_spec):
    first, second = (finished(prune_spec, perplexity="builtin", window=window) for window in (32, 64))
    assert {"The runs differ in their perplexity text.", "The runs differ in window: 32 and 64."} <= set(
        compare_runs(first, second).warnings
    )
    usual = finished(probe_spec, recovery=False)
    comparison = compare_runs(
        usual, finished(probe_spec, recovery=False, method="magnitude", prompts={"en": {"reply": "A:"}})
    )
    assert comparison.warnings == ["The runs differ in their prompts."]
    assert [row.paired.total for row in comparison.differences] == [10] * 4
    with pytest.raises(prunelab.InputError, match="no figures in common"):
        compare_runs(first, usual)


def test_compare_pairs_a_question_that_is_asked_twice(probe_spec, tmp_path):
    rows = [f"w1 w2 w3 w4 w5 w{n // 2},w6 w7,w{n},w{n},x{n}" for n in range(6)]
    (questions := tmp_path / "twice.csv").write_text("\n".join(["passage,question,answer,option_a,option_b", *rows]))
    runs = [finished(probe_spec, data=str(questions), recovery=False, method=name) for name in ("wanda", "magnitude")]
    assert [row.paired.total for row in compare_runs(*runs).differences] == [6] * 4
