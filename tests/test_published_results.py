"""The pages of the studies against their results. A comment above each table names its file and its place there."""

import json
import re
from pathlib import Path

import pytest

from prunelab.report.figures import summary_figure
from prunelab.report.formats import markdown_table
from prunelab.report.summary import summary_tables
from prunelab.results.summary import Summary
from prunelab.specs.load import read_runs, validate

DOCS = Path(__file__).parents[1] / "docs/measurements"
MARKED = r"<!-- results/(\S+)\.json, table (\d+) -->\n((?:\|.*\n)+)"
TABLES = {
    (name, int(place)): table.strip()
    for page in sorted(DOCS.glob("*.md"))
    for name, place, table in re.findall(MARKED, page.read_text())
}
GAP, SIZES = "plateau-gap", "illusion-sizes"
PRESETS = sorted(path.stem for path in DOCS.glob("results/*.json") if path.stem != GAP)


def stored(name):
    return json.loads((DOCS / "results" / f"{name}.json").read_text())


@pytest.mark.parametrize("name", PRESETS)
def test_a_page_shows_every_table_of_its_summary(name):
    tables = [markdown_table(each) for each in summary_tables(Summary(**stored(name)))]
    assert {place: table for (source, place), table in TABLES.items() if source == name} == dict(enumerate(tables, 1))


def summary_and_specs(name):
    return Summary(**stored(name)), [validate(values) for values in read_runs(name)]


@pytest.mark.parametrize("name", [name for name in PRESETS if name != SIZES])
def test_a_study_has_the_design_of_its_preset(name):
    summary, specs = summary_and_specs(name)
    for study, spec in zip(summary.studies, specs, strict=True):
        assert spec.model.endswith(study.model)
        assert (study.structure, study.signal, study.seeds) == (spec.structure, spec.signal, spec.seeds)
        assert {row.feature for row in study.verdict.classes} == set(spec.features)
        assert spec.sparsity in ("auto", study.sparsities)


def test_the_probes_have_the_design_of_their_preset():
    summary, specs = summary_and_specs(SIZES)
    planned = [
        (spec.model.rpartition("/")[2], language, name, spec.limit, language in spec.recovery_languages)
        for spec in specs
        for language in ("en", "es")
        for name in spec.method or [step["step"] for step in spec.steps]
    ]
    found = [
        (row.model, row.language, row.label.split()[0], row.items, "oracle" in row.pruned) for row in summary.probes
    ]
    assert sorted(found) == sorted(planned)


def test_the_figure_names_sizes_as_models_are_named():
    axes = summary_figure(Summary(**stored(SIZES))).axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["135M", "362M", "1.71B"]


def test_the_table_of_the_gap_is_the_benchmarks():
    rows = [line.strip("| ").split(" | ") for line in TABLES[GAP, 1].splitlines()[2:]]
    expected = {name: [f"{100 * each:.1f}" for each in row.values()] for name, row in stored(GAP).items()}
    assert {name: figures for name, *figures in rows} == expected
