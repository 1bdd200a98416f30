"""Specs that hold several runs, and their summary."""

import json
import re
from pathlib import Path

import pytest
import tomli_w
from typer.testing import CliRunner

import prunelab
from prunelab.cli.app import app
from prunelab.results.summary import Summary
from prunelab.specs.load import read_runs, single_runs
from tests import tiny
from tests.processes import command, json_of


def write(shared, *runs):
    Path("series.toml").write_text(tomli_w.dumps(shared | {"runs": list(runs)}))
    return "series.toml"


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def test_each_run_is_the_shared_keys_under_its_own_and_then_the_flags():
    shared = {"kind": "study", "model": "digits-vit", "data": "digits", "seeds": 4, "finetune": {"epochs": 1}}
    name = write(shared, {"seeds": 2}, {"Structure": "heads"})
    shown = json.loads(invoke("run", name, "--dry-run", "--json", "--seed", 7, "--set", "finetune.train_size=9"))
    found = [[each["spec"][key] for key in ("seeds", "structure", "seed")] for each in shown]
    assert (found, shown[1]["spec"]["finetune"]["train_size"]) == ([[2, "channels", 7], [4, "heads", 7]], 9)
    assert prunelab.load_spec("series.toml:2").structure == "heads"
    assert {"plateau-demo", "illusion-sizes:5"} <= set(single_runs())
    for source, cause in (("series.toml", "holds 2 runs. Give one, as series.toml:1"), ("series.toml:3", "1 to 2")):
        with pytest.raises(prunelab.InputError, match=cause):
            prunelab.load_spec(source)


@pytest.mark.parametrize("text", ["runs = 3", "runs = []", "runs = [1]", "[runs]\nseed = 1", "[[runs]]\n" * 101])
def test_runs_that_are_no_tables_are_refused(text):
    Path("series.toml").write_text(text)
    with pytest.raises(prunelab.InputError, match="runs: give 1 to 100 tables"):
        read_runs("series.toml")


@pytest.mark.slow
def test_a_stopped_series_goes_on_with_the_same_command_and_ends_in_a_summary(study_spec):
    shared = {key: each for key, each in study_spec.items() if key != "baselines"} | {"iterations": 1}
    name = write(shared, {"structure": "heads", "sparsity": 0.5}, {"structure": "tokens"})
    first, second = (prunelab.open_run(each["run"]) for each in json_of("run", name, "--detach"))
    second.attempt.request_stop()
    done = command("run", name)
    assert (done.returncode, second.status, second.attempt.path.name) == (0, "done", "0002"), done.stderr
    assert all(
        words in done.stdout
        for words in ("of 2 studies have a plateau", "Each selection problem", "heads of model", "tokens of model")
    )
    for ending in ("json", "md", "png"):
        invoke("summary", first.id, second.id, "--out", f"both.{ending}")
    heads, tokens = Summary.model_validate_json(Path("both.json").read_text()).studies
    assert heads.dense_accuracy == tokens.dense_accuracy == pytest.approx(first.document()["dense_accuracy"], abs=1e-6)
    assert ("| heads of model | 4 |" in Path("both.md").read_text(), Path("both.png").stat().st_size > 9999) == (
        True,
    ) * 2
    for words, cause in ((["--out", "both.md"], "already exists"), (["--out", "both.doc"], "unknown ending")):
        with pytest.raises(prunelab.InputError, match=cause):
            invoke("summary", first.id, *words)


@pytest.mark.slow
def test_probes_of_two_sizes_are_ruled_on_together_with_recovery_in_one_language(probe_spec, tmp_path):
    (small := tiny.language_model()).save(tmp_path / "small")
    rows = [f"{code},Where is {n}?,place {n},The {n} is at place {n}." for n in range(5) for code in ("en", "de")]
    Path("asked.csv").write_text("\n".join(["language,question,answer,passage", *rows]))
    spec = probe_spec | {"data": "asked.csv", "recovery_languages": "EN", "beams": 2, "samples": 1}
    runs = [prunelab.run(spec, model=each)["run"] for each in (tmp_path / "small", probe_spec["model"])]
    found = Summary.model_validate_json(invoke("summary", *runs, "--json", "--out", "sizes.pdf"))
    assert found.probes[0].parameters == sum(each.numel() for each in small.module.parameters())
    assert {(row.language, "oracle" in row.pruned) for row in found.probes} == {("en", True), ("de", False)}
    assert (len(found.claims), "less the largest's" in found.claims[4].figure) == (5, True)
    with pytest.raises(prunelab.InputError, match="recovery_languages: unknown language 'fr'"):
        prunelab.run(spec, recovery_languages="fr")
    with pytest.raises(prunelab.InputError, match="probe the same pruned model"):
        invoke("summary", runs[1], prunelab.run(spec)["run"])


@pytest.mark.slow
def test_several_sparsities_are_named_runs_with_one_table_and_one_curve(vit):
    small = ["--data", "digits", "--method", "magnitude", "--test-size", 100, "--calibration-size", 16]
    done = command("prune", "--model", vit, *small, "--sparsity", "0.9,50%", "--out", "cut", "--name", "my sweep")
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("\n──"), done.stdout.count("Accuracy in %, by % removed")) == (1, 1)
    results = [prunelab.open_run(f"my sweep-{number}").result for number in (1, 2)]
    assert [Path(each["out"]).name for each in results] == ["cut-0.5", "cut-0.9"]
    assert all(f"{each['pruned']['accuracy']:.1%}" in done.stdout for each in results)
    invoke("summary", "my sweep-1", "my sweep-2", "--out", "sweep.png")
    assert Path("sweep.png").read_bytes().startswith(b"\x89PNG")

    invoke("rename", "my sweep-2", "deep")
    assert [each["name"] for each in json.loads(invoke("runs", "--json"))] == ["deep", "my sweep-1"]
    speed = "" if results[1]["pruned"].get("latency_is_noisy") else r"\d.\d× as fast, "
    assert re.search(rf"done +prune +model +magnitude +90% removed +{speed}\d+% smaller", invoke("runs"))
    with pytest.raises(prunelab.InputError, match="not `last`"):
        invoke("rename", "deep", "last")

    compared, (a, b) = invoke("compare", "my sweep-1", "deep"), (each["pruned"] for each in results)
    assert compared.startswith(f"Against A, B is {1 - b['bytes'] / a['bytes']:.0%} smaller, with ")
    assert re.search(r"--sparsity +0.5 +0.9", compared) and "e+" not in compared
    assert b["accuracy"] < a["accuracy"] and f" {100 * (b['accuracy'] - a['accuracy']):+.1f} [" in compared
