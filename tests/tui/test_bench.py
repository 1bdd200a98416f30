"""Each flow, by keys alone."""

import asyncio
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import prunelab
from prunelab.report.items import read_rows
from prunelab.runs.folder import all_runs
from prunelab.runs.gpus import GpuLoad
from prunelab.specs.jobs import KINDS
from prunelab.specs.load import to_toml
from prunelab_tui.app import Bench
from tests.hostile import OTHER_SCRIPTS, hostile_probe
from tests.processes import events, json_of, until

SIZES = [(80, 24), (200, 50)]


def screen(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def sees(pilot, text, patience=120):
    deadline = time.monotonic() + patience
    # A long path folds inside its panel, at a place that depends on the temporary folder's name.
    while text not in re.sub(r" *│\n│ *", "", screen(pilot.app)):
        assert time.monotonic() < deadline, f"{text!r} is not on the screen:\n{screen(pilot.app)}"
        await asyncio.sleep(0.05)


async def answer(pilot, key, text):
    """Open a dialog, replace its text, and take it."""
    await pilot.press(key)
    await sees(pilot, "esc cancels", 10)
    pilot.app.screen.query_one("Input").value = text
    await pilot.pause()
    await pilot.press("enter")
    await pilot.pause()


async def load(pilot, spec):
    Path("mine.toml").write_text(to_toml(prunelab.load_spec(spec)))
    await answer(pilot, "p", "mine.toml")


@pytest.mark.parametrize("size", SIZES)
async def test_the_slider_and_the_features(runs, size):
    async with Bench(runs).run_test(size=size) as pilot:
        await pilot.press("3", "x", "down", "down", "left", "space", "down", "right")
        assert pilot.app.form.spec().sparsity == [0.6, 0.69]
        await sees(pilot, "keeps 102 of 256", 5)
        await answer(pilot, "enter", "70")
        await sees(pilot, "Did you mean 0.7", 5)
        await pilot.press("%", "enter", "2", "space", "down", "space")
        spec = pilot.app.form.spec()
        assert (spec.sparsity, spec.features[:2]) == ([0.7], ["V1d", "RandomSpline"])
        await sees(pilot, "Smoothed range", 5)
        await sees(pilot, "← removed ┊", 30)


async def test_the_form_follows_the_job_and_errors_stand_beside_their_field(runs, llama):
    async with Bench(runs).run_test(size=(80, 24)) as pilot:
        await pilot.press("1", "right", "2", "down", "right")
        await sees(pilot, "set by pattern 2:4", 5)
        assert pilot.app.form.spec().sweep == [("wanda", 0.5)]
        await pilot.press("down", "down")
        await answer(pilot, "enter", "many")
        lines = screen(pilot.app).splitlines()
        assert "✗" in lines[next(n for n, line in enumerate(lines) if "calibration samples" in line) + 1]
        await pilot.press("r", "1", "right", "down")
        assert all_runs(runs) == []
        await answer(pilot, "enter", llama)
        await sees(pilot, "4 blocks × 64", 5)
        assert (pilot.app.form.spec().method, pilot.app.form.spec().data) == ("wanda", None)


@pytest.mark.parametrize("kind", KINDS)
async def test_every_flag_of_a_command_is_a_field(runs, kind):
    async with Bench(runs).run_test() as pilot:
        pilot.app.form.switch(kind)
        await pilot.press("o")
        keys = pilot.app.screen.query_one("Fields").keys
        assert set(KINDS[kind].model_fields) - {key.partition(".")[0] for key in keys} <= {
            "kind",
            "steps",  # no flag: they come from a spec file
            "model",
            "data",
            "sparsity",
        }
        await pilot.press(*["down"] * keys.index("seed"))
        await answer(pilot, "enter", "7")
        assert pilot.app.form.get("seed") == "7"


async def test_presets_the_command_help_the_palette_and_the_theme(runs, monkeypatch):
    monkeypatch.setattr("prunelab_tui.widgets.top_bar.gpu_loads", lambda: {"cuda:0": GpuLoad(0.5, 11 << 30, 80 << 30)})
    async with Bench(runs).run_test(size=(140, 50)) as pilot:
        await sees(pilot, "50%  mem 11/80G", 5)
        await answer(pilot, "p", "illusion-cpu")
        await answer(pilot, "w", "mine")
        assert prunelab.load_spec("mine") == prunelab.load_spec("illusion-cpu")
        await pilot.press("c")
        assert shlex.split(pilot.app.clipboard)[:2] == ["prunelab", "probe"]
        await pilot.press("escape", "question_mark")
        await sees(pilot, "Save the bench as a preset", 5)
        await pilot.press("escape", "ctrl+p", *"light and dark")
        await sees(pilot, "key t", 10)
        await pilot.press("enter")
        await pilot.pause(0.2)
        assert not pilot.app.current_theme.dark


@pytest.mark.parametrize("no_colour", [False, True])
async def test_run_tweak_compare_and_export_on_the_real_engine(runs, study_spec, monkeypatch, no_colour):
    if no_colour:
        monkeypatch.setenv("NO_COLOR", "1")
    async with Bench(runs).run_test(size=(200, 50), notifications=True) as pilot:
        await load(pilot, study_spec)
        await pilot.press("r")
        await sees(pilot, "study done")
        await pilot.press("3", "up", "r")
        await sees(pilot, "S=0.8  S=0.9")
        await sees(pilot, "study done")
        assert "dense" not in [each["label"] for each in events(all_runs(runs)[0], "cell_started")]
        await pilot.resize_terminal(80, 24)
        await pilot.press("4")
        await sees(pilot, "●plateau", 5)
        await pilot.press("v")
        await sees(pilot, "At S=0.9 the plateau is", 5)
        await pilot.press("end")
        await sees(pilot, "Kept channels per block", 5)
        await answer(pilot, "e", "html")
        pilot.app.screen.query_one("Input").value = "page.html"
        await pilot.press("enter")
        await sees(pilot, "Wrote page.html", 60)
        await pilot.press("l", "d", "down", "d")
        await sees(pilot, "B − A", 30)
        await pilot.press("escape", "g")
        await sees(pilot, "attempt 1", 5)
        await pilot.press("escape", "f")
        await pilot.pause()
        assert pilot.app.form.spec() == prunelab.load_spec(study_spec)


async def test_stop_resume_a_failure_and_a_models_export(runs, study_spec, probe_spec):
    async with Bench(runs).run_test(size=(80, 24)) as pilot:
        await load(pilot, study_spec | {"iterations": 5000})
        await pilot.press("r", "s", "n")
        await sees(pilot, "study running")
        await pilot.press("s", "y")
        await sees(pilot, "study stopped")
        await pilot.press("l", "u")
        await sees(pilot, "study running")
        await load(pilot, probe_spec)
        await pilot.press("r")
        await sees(pilot, "1 queued")
        await pilot.press("s", "y")
        await sees(pilot, "probe done")
        await sees(pilot, "en wanda 0.5", 5)
        await answer(pilot, "e", "model")
        await pilot.press("enter")
        await sees(pilot, "prune done")
        assert Path("pruned-model/model.safetensors").exists()
        await answer(pilot, "e", "model")
        await pilot.press("enter")
        await sees(pilot, "already exists")


@pytest.mark.parametrize("size", SIZES)
async def test_markup_escape_codes_and_other_scripts_stay_text(runs, probe_spec, monkeypatch, tmp_path, size):
    hostile_probe(probe_spec, monkeypatch, tmp_path)
    async with Bench(runs).run_test(size=size, notifications=True) as pilot:
        for keys, text in [
            (["l"], "[red]q\\x1b"),
            (["enter"], "[bold]<i>$m"),
            (["4"], "[bold]<i>$m"),
            (["l", "f"], "\\x1b[2J"),
            (["i"], "✗ =1+1 [/INST]"),
        ]:
            await pilot.press(*keys)
            await sees(pilot, text, 10)
            assert "\x1b" not in screen(pilot.app)
        await pilot.press("g")
        await sees(pilot, "4 of 8", 5)
        seen = ""
        for _ in range(4):
            seen += screen(pilot.app)
            assert {strip.cell_length for strip in pilot.app.screen._compositor.render_strips()} == {size[0]}
            await pilot.press("down")
        assert all(text[:3] in seen for text in OTHER_SCRIPTS)
        await pilot.press("f")
        await sees(pilot, f"outcome: {pilot.app.query_one('ItemsTab').filters['outcome']}", 5)


async def test_the_worst_prompt_is_first_with_both_replies_side_by_side(runs, probe_spec):
    Path("prompts.txt").write_text("\n".join(f"[/INST] \x1b[2J {word}" for word in ("bees", "salt", "rain")))
    prunelab.run(probe_spec, data="prompts.txt", method="magnitude")
    worst = max(read_rows(prunelab.open_run()), key=lambda row: row.along.mean_kl)
    async with Bench(runs).run_test(size=(80, 24)) as pilot:
        await pilot.press("l")
        await sees(pilot, "prompts.txt", 10)
        await pilot.press("enter")
        await sees(pilot, "replies are the same", 10)
        await pilot.press("i")
        await sees(pilot, f"KL {worst.along.mean_kl:.3g}, same top token", 10)
        assert re.search(r"dense +magnitude 0.5", screen(pilot.app))
        assert f"[/INST] \\x1b[2J {worst.messages[0]['content'][-4:]}" in screen(pilot.app)


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_a_run_outlives_the_terminal_that_started_it(runs, study_spec, tmp_path):
    def tmux(*words):
        return subprocess.run(
            ["tmux", "-u", "-S", "tmux.sock", *words], capture_output=True, text=True, check=False
        ).stdout

    Path("mine.toml").write_text(to_toml(prunelab.load_spec(study_spec, iterations=30)))
    tmux("new", "-d", "-x", "80", "-y", "24", f"{sys.executable} -m prunelab")
    try:
        for text, keys in [
            ("1 Model", ["p"]),
            ("type to search", ["mine.toml"]),
            ("mine.toml  file", ["Enter"]),
            ("runs 0.8 ", ["r"]),
            ("study running", []),
        ]:
            until(lambda text=text: text in tmux("capture-pane", "-p"), 60)
            tmux("send-keys", *keys)
    finally:
        tmux("kill-server")
    assert (all_runs(runs)[0].status, json_of("attach", "last")["status"]) == ("running", "done")


async def test_the_slider_sets_a_budget_the_arrows_walk_the_frontier_and_a_key_exports(runs, vit):
    spec = {"kind": "shrink", "model": vit, "data": "digits", "size": "70%", "use": "channels", "iterations": 0}
    async with Bench(runs).run_test(size=(80, 24)) as pilot:
        await load(pilot, spec | {"device": "cpu", "test_size": 40, "proxy_size": 40, "calibration_size": 32})
        await pilot.press("3", "space", "up", "left")
        await sees(pilot, "at most 59% of the FLOPs", 5)
        assert (pilot.app.form.spec().size, pilot.app.form.spec().flops) == (None, 0.59)
        await pilot.press("r")
        await sees(pilot, "shrink done")
        (searched,) = all_runs(runs)
        frontier = searched.result["frontier"]
        await pilot.press(*["left"] * len(frontier), "right")
        await sees(pilot, f"‹ point 2 of {len(frontier)} ›", 5)
        assert re.search(r"% smaller, .* points lost(?s:.*)channels +[▁-█]", screen(pilot.app))
        await answer(pilot, "x", "second")
        await sees(pilot, "‹ point 1 of 1 ›")
        await sees(pilot, "shrink done")
    kept = [block.mlp.fc2.in_features for block in prunelab.load_pruned("second").blocks]
    assert kept == frontier[1]["steps"][0]["keep"]
