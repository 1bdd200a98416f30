"""The first screen, what the bench remembers, and the steps that it offers."""

import os
import re
from pathlib import Path

import pytest

import prunelab
from prunelab.report.jobs.items import read_harm
from prunelab.runs.folder import all_runs, create_run
from prunelab_tui.form import state_file
from tests.tui.driving import SIZES, using

ENTER, ESCAPE, RIGHT = "\r", "\x1b", "\x1b[C"


@pytest.fixture
def prune_spec(vit):
    sizes = {"test_size": 100, "calibration_size": 16, "device": "cpu"}
    return {"kind": "prune", "model": vit, "data": "digits", "method": "magnitude", "sparsity": 0.9} | sizes


@pytest.mark.parametrize("size", SIZES)
async def test_the_first_screen_leads_to_a_shrink_and_no_key_of_a_burst_is_lost(runs, vit, size):
    Path("my-dino").symlink_to(vit)
    Path("photos").mkdir()
    async with using(runs, size) as user:
        assert re.search("Shrink my model(?s:.*)Check a compressed model(?s:.*)Run a paper's study", user.screen)
        await user.send(f"{ENTER}mydin{ENTER}pht{ENTER} {ENTER}80MB{ENTER}?{ESCAPE}1{RIGHT}")
        assert [user.app.form.get(key) for key in ("kind", "model", "data")] == ["study", "my-dino", "photos/"]
        await user.press("left")
        assert (user.app.form.spec().size, all_runs(runs)) == (80_000_000, [])
        await user.press("down")
        await user.sees("A timm or transformers hub id, or a folder.", 5)


async def test_a_mistyped_budget_is_explained_on_its_slider(runs):
    async with using(runs) as user:
        await user.press("enter", "escape", "enter", "x", "enter")
        await user.sees("✗ 'x' is not a share.", 5)


async def test_the_other_two_choices(runs, llama):
    async with using(runs) as user:
        await user.send(f"j{ENTER}{llama}{ENTER}{llama}{ENTER}{ENTER}")
        spec = user.app.form.spec()
        assert (spec.model, spec.pruned, spec.data, spec.method, spec.calibration) == (
            llama,
            llama,
            ["builtin"],
            [],
            "auto",
        )
        await user.send(f"hj{ENTER}plat{ENTER}")
        assert user.app.form.spec() == prunelab.load_spec("plateau-demo")


@pytest.mark.slow
async def test_it_comes_back_as_it_was_left_even_elsewhere_and_offers_a_stopped_run_once(runs, vit, prune_spec):
    Path("mine").symlink_to(vit)
    async with using(runs) as user:
        await user.send(f"{ENTER}mine{ENTER}{ENTER} {RIGHT}t")
        left = user.app.form.spec()
    os.chdir(runs)
    (stopped := create_run(runs, prunelab.load_spec(prune_spec), [])).attempt.request_stop()
    for is_offered in (True, False):
        async with using(runs) as user:
            await user.sees("Resume it?" if is_offered else "51% of the size", 10)
            await user.pilot.pause(0.3)
            assert (len(user.app.screen_stack), user.app.form.spec()) == (1 + is_offered, left)
            assert not user.app.current_theme.dark
    state_file(runs).write_text('{"folder": "", "kind": "what", "jobs": {}}')
    async with using(runs, notifications=True) as user:
        await user.sees("Resume it?", 10)
        await user.press("y")
        await user.sees("prune done")
    assert stopped.status == "done"


async def test_options_are_grouped_and_list_what_applies(runs, prune_spec, llama):
    async with using(runs) as user:
        await user.load(prune_spec)
        await user.press("o")
        keys = user.app.screen.query_one("Fields").keys
        assert (keys[0], keys.index("onnx") < 6) == ("#Export", True)
        assert {"repair", "distil_epochs", "slurm"} <= set(keys)
        assert {"pattern", "perplexity", "calibration", "slurm_gpus", "unit"}.isdisjoint(keys)
        await user.send(f"/slurm gp{ENTER}")
        await user.sees("No effect as the bench is set", 5)
        await user.sees("it needs --slurm", 5)


@pytest.mark.slow
async def test_a_sweep_runs_each_value_once_and_the_export_is_the_sliders(runs, prune_spec):
    async with using(runs) as user:
        await user.load(prune_spec)
        await user.send(f"3{ENTER}0.5,0.9{ENTER}rrr")
        await user.sees("With 90% removed")
        assert [run.spec.sparsity for run in all_runs(runs)] == [0.9, 0.5]
        await user.press("v")
        await user.sees("Each pruned model", 5)
        assert all(f"{run.result['pruned']['accuracy']:.1%}" in user.screen for run in all_runs(runs))

        await user.press("i")
        await user.sees("sorted by harm", 10)
        harm, result = read_harm(all_runs(runs)[0]), all_runs(runs)[0].result
        assert harm.total >= round(100 * result["drop"]["mean"]) > 0
        assert all(each.dense == each.gold != each.pruned for each in harm.examples)
        worst = harm.classes[0]
        await user.sees(f"the original got {worst.dense:.1%} right, and this one {worst.pruned:.1%}", 5)
        await user.send(f"/wrong {harm.examples[0].example}{ENTER}")
        await user.sees("▀" * 20, 5)

        await user.send("3x\x1b[Be")
        await user.sees("model: magnitude 0.8  as the bench is set", 5)
        await user.send(f"{ENTER}thin{ENTER}")
        await user.sees(f"Saved in {Path('thin').absolute()}")
        assert all_runs(runs)[0].spec.sparsity == 0.8

        await user.send(f"ljRdeep cut{ENTER}")
        await user.sees("deep cut", 5)
        await user.send("SSSSSS")
        await user.sees("sorted by budget", 5)
        assert re.findall(r"(\d+)% removed", user.screen) == ["50", "80", "90"]
        await user.send(f"/deep{ENTER}")
        await user.sees("1 of 3 runs", 5)
        assert re.search(r"magnitude · 90% removed · .*% smaller", user.screen)


async def test_a_finished_prune_leads_on_to_its_probe(runs, llama):
    spec = {"kind": "prune", "model": llama, "method": "magnitude", "sparsity": 0.5, "device": "cpu"}
    prunelab.run(spec, out="sparse")
    async with using(runs) as user:
        await user.press("l")
        await user.sees("50% sparse", 10)
        await user.press("enter")
        await user.sees("Next (n): probe this, export, report.", 10)
        await user.send(f"nprobe{ENTER}")
        probe = user.app.form.spec()
        assert (probe.kind, probe.model, probe.pruned) == ("probe", llama, str(Path("sparse").absolute()))
