"""What an earlier release stored must open whole."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import prunelab
from prunelab.report.formats import write_report
from prunelab.report.jobs.items import read_harm, read_rows
from prunelab.runs.folder import all_runs
from prunelab.specs.jobs import FORMAT
from prunelab.specs.shrinking import candidate_spec
from tests.processes import events
from tests.release.record import leaves
from tests.stored.make import PIXELS, PLACEHOLDER, TOKENS, outputs

# New results lack these keys, which repeated what a step or a model's own result has. Stored JSON still shows them.
RETIRED = {"repair", "pattern", "zeros", "block_weights", "left_dense", "gate.lost", "gate.paired"}


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    folder = shutil.copytree(
        Path(__file__).parent / f"format-{request.param}", tmp_path, symlinks=True, dirs_exist_ok=True
    )
    return at_home(folder)


def at_home(folder):
    for path in [*folder.rglob("spec.toml"), *folder.rglob("request.json")]:
        path.write_text(path.read_text().replace(PLACEHOLDER, str(folder)))
    return folder


@pytest.mark.slow
async def test_finished_runs_give_their_results_events_and_reports(stored):
    finished = [run for run in all_runs(stored / "runs") if run.status == "done"]
    assert sorted(run.spec.kind for run in finished) == ["finetune", "probe", "prune", "prune", "study"]
    shutil.copytree(Path(__file__).parent / "format-1-suites", stored / "later", symlinks=True)
    (on_prompts,) = all_runs(at_home(stored / "later") / "runs")
    assert [each["suite"] for each in on_prompts.result["results"]] == ["reasoning", "prompts"]
    for run in [*finished, on_prompts]:
        written, read = (
            leaves(json.loads((run.path / "result.json").read_text())),
            leaves(run.typed_result().model_dump(mode="json")),
        )
        assert written.items() <= leaves(run.document()).items()
        assert {key: value for key, value in written.items() if key not in RETIRED}.items() <= read.items()
        if run.spec.kind == "probe":
            rows = [json.loads(line) for line in (run.path / "items.jsonl").read_text().splitlines()]
            assert [each.model_dump(mode="json", exclude_unset=True) for each in read_rows(run)] == rows != []
        lines = [line for path in run.path.glob("events/*") for line in path.read_text().splitlines()]
        assert len([each async for each in prunelab.follow(run) if each["event"] != "status"]) == len(lines)
        write_report(run, stored / f"{run.id}.html", "html")
        assert run.id in (stored / f"{run.id}.html").read_text()


@pytest.mark.slow
async def test_a_stopped_run_goes_on_from_its_checkpoint(stored):
    (run,) = [run for run in all_runs(stored / "runs") if run.status == "stopped"]
    await prunelab.resume(run)
    assert (await prunelab.wait(run))["status"] == "done"
    steps = [each["step"] for each in events(run, "search") if each["label"].startswith("A5")]
    assert steps == list(range(run.spec.iterations + 1))


@pytest.mark.slow
async def test_prunes_that_were_stopped_midway_redo_no_block_and_a_sweep_goes_on(tmp_path):
    for name in ("vit", "llama"):
        shutil.copytree(Path(__file__).parent / "format-1" / name, tmp_path / name)
    shutil.copytree(Path(__file__).parent / "format-1-midway", tmp_path, symlinks=True, dirs_exist_ok=True)
    runs = all_runs(at_home(tmp_path) / "runs")
    for run in runs:
        await prunelab.resume(run)
    for run in runs:
        resumed, fresh = await prunelab.wait(run), prunelab.run(run.spec, runs_dir=tmp_path / "fresh")
        blocks = [[each["block"] for each in events(each, "block")] for each in (run, prunelab.open_run(fresh["path"]))]
        assert resumed["status"] == "done"
        if run.spec.kind == "prune":
            assert blocks[0] == blocks[1]
        else:  # Its stored answers are to other options, so it must ask again.
            assert resumed["results"] == fresh["results"]
        assert resumed.get("sparsity") == fresh.get("sparsity")
    assert len(runs) == 3


def test_a_spec_keeps_its_values(stored):
    written = tomllib.loads((stored / "spec.toml").read_text())
    del written["format"]
    assert written.items() <= prunelab.load_spec(stored / "spec.toml").model_dump().items()


def test_exported_models_give_the_outputs_that_they_gave(stored):
    torch.testing.assert_close(outputs(stored), load_file(stored / "outputs.safetensors"), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_fitted_model_can_be_pruned(stored):
    spec = {"kind": "prune", "method": "taylor", "sparsity": 0.5, "data": "digits", "test_size": 40}
    (fitting,) = [run for run in all_runs(stored / "runs") if run.spec.kind == "finetune"]
    assert prunelab.run(spec, model=stored / "fitted-vit")["dense"]["accuracy"] == fitting.result["accuracy"]


@pytest.mark.parametrize(
    "name", ["plain-channels-efficientnet", "merging-vit", "narrow-vit", "uneven-llama", "packed-llama"]
)
@torch.no_grad()
def test_exports_that_are_packed_or_that_no_config_expresses_give_their_outputs(name):
    """The first lists only the widths of channels that pass through no depthwise convolution."""
    folder = Path(__file__).parent / "format-1-structures"
    module = prunelab.load_pruned(folder / name)
    got = module(TOKENS).logits[0, -1] if "llama" in name else module(PIXELS)
    torch.testing.assert_close(got, load_file(folder / f"{name}.safetensors")["outputs"], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_merging_export_still_merges_the_same_tokens():
    folder = Path(__file__).parent / "format-1-structures"
    stored = load_file(folder / "merging-vit.safetensors")
    tokens = prunelab.load_pruned(folder / "merging-vit").forward_features(stored["noise"])
    torch.testing.assert_close(tokens, stored["tokens"], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_stored_frontier_opens_and_exports_a_point(stored):
    shutil.copytree(Path(__file__).parent / "format-1-shrink", stored / "later", symlinks=True)
    shutil.copytree(stored / "vit", stored / "later/vit")
    (run,) = all_runs(at_home(stored / "later") / "runs")
    assert leaves(run.result).items() <= leaves(run.typed_result().model_dump(mode="json")).items()
    assert "What else the search tried" in write_report(run, stored / "page.md")[0].read_text()
    assert len(read_harm(run).examples) == len(run.result["harmed"])
    shutil.copytree(Path(__file__).parent / "format-1-harm", run.path, dirs_exist_ok=True)  # files that a run may have
    harm = read_harm(run)
    assert (run.name, harm.classes[2].name, harm.examples[0].thumbnail[:4]) == ("first try", "7", "/9j/")
    point = run.result["frontier"][-1]
    assert (
        prunelab.run(candidate_spec(run.spec, run.provenance, point["steps"], "small"))["pruned"]["flops"]
        == point["flops"]
    )
