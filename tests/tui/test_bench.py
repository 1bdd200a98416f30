"""Each flow, by keys alone."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import prunelab
from prunelab.report.jobs.items import read_rows
from prunelab.runs.folder import all_runs
from prunelab.runs.gpus import GpuLoad
from prunelab.specs.jobs import KINDS
from prunelab.specs.load import to_toml
from tests.hostile import OTHER_SCRIPTS, hostile_probe
from tests.processes import events, json_of, until
from tests.tui.driving import SIZES, using

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", SIZES)
async def test_the_slider_and_the_features(runs, size):
    async with using(runs, size=size) as user:
        await user.press("3", "x", "down", "down", "left", "space", "down", "right")
        assert user.app.form.spec().sparsity == [0.6, 0.69]
        await user.sees("102 of 256 channels", 5)
        await user.answer("enter", "70")
        await user.sees("Did you mean 0.7", 5)
        await user.press("%", "enter", "2", "space", "down", "space")
        spec = user.app.form.spec()
        assert (spec.sparsity, spec.features[:2]) == ([0.7], ["V1d", "RandomSpline"])
        await user.sees("V1d: Smoothed range", 5)
        await user.sees("← removed ┊", 30)


async def test_the_form_follows_the_job_and_errors_stand_beside_their_field(runs, llama):
    async with using(runs, size=(80, 24)) as user:
        await user.press("1", "right", "2", "down", "down", "right")
        await user.sees("set by pattern 2:4", 5)
        assert user.app.form.spec().sweep == [("wanda", 0.5)]
        await user.press("down", "down")
        await user.answer("enter", "many")
        lines = user.screen.splitlines()
        assert "✗" in lines[next(n for n, line in enumerate(lines) if "calibration samples" in line) + 1]
        await user.press("r", "1", "right", "down")
        assert all_runs(runs) == []
        await user.answer("enter", llama)
        await user.sees("4 blocks · ", 5)
        assert (user.app.form.spec().method, user.app.form.spec().data) == ("wanda", None)


@pytest.mark.parametrize("kind", KINDS)
async def test_every_flag_of_a_command_is_a_field(runs, kind):
    async with using(runs) as user:
        await user.send(f"b\r{kind}\r")
        await user.send("o/ \r")  # a search lists what would do nothing too
        keys = user.app.screen.query_one("Fields").keys
        assert set(KINDS[kind].model_fields) - {key.partition(".")[0] for key in keys} <= {
            "kind",
            "steps",  # no flag: they come from a spec file
            "fingerprints",  # no flag: `export` sets them
            "model",
            "data",
            "sparsity",
        }
        await user.send("/\x7fseed\r")
        await user.press(*["j"] * (kind == "study"))
        await user.answer("enter", "7")
        assert user.app.form.get("seed") == "7"


async def test_presets_the_command_help_the_palette_and_the_theme(runs, monkeypatch):
    monkeypatch.setattr("prunelab_tui.widgets.top_bar.gpu_loads", lambda: {"cuda:0": GpuLoad(0.5, 11 << 30, 80 << 30)})
    async with using(runs, size=(140, 50)) as user:
        await user.sees("50%  mem 11/80G", 5)
        await user.answer("p", "illusion-demo")
        await user.answer("w", "mine")
        assert prunelab.load_spec("mine") == prunelab.load_spec("illusion-demo")
        await user.press("c")
        assert shlex.split(user.app.clipboard)[:2] == ["prunelab", "probe"]
        await user.press("escape", "question_mark")
        await user.sees("Save the bench as a preset", 5)
        await user.press("escape", "ctrl+p", *"light and dark")
        await user.sees("key t", 10)
        await user.press("enter")
        await user.pilot.pause(0.2)
        assert not user.app.current_theme.dark


@pytest.mark.parametrize("no_colour", [False, True])
async def test_run_tweak_compare_and_export_on_the_real_engine(runs, study_spec, monkeypatch, no_colour):
    if no_colour:
        monkeypatch.setenv("NO_COLOR", "1")
    study_spec |= {"sparsity": [0.85]}  # so that the second run clearly loses accuracy, however the model was trained
    async with using(runs, size=(200, 50), notifications=True) as user:
        await user.load(study_spec)
        await user.press("r")
        await user.sees("study done")
        await user.press("3", "up", "r")
        await user.sees("85% removed  95% removed")
        await user.sees("study done")
        assert "dense" not in [each["label"] for each in events(all_runs(runs)[0], "cell_started")]
        await user.pilot.resize_terminal(80, 24)
        await user.press("4")
        await user.sees("●plateau", 5)
        await user.press("v")
        await user.sees("Removing 95% of the channels by magnitude", 5)
        await user.press("end")
        await user.sees("Kept channels per block", 5)
        await user.answer("e", "html")
        user.app.screen.query_one("Input").value = "page.html"
        await user.press("enter")
        await user.sees("Wrote ", 60)
        assert Path("page.html").exists()
        await user.press("l", "d", "down", "d")
        await user.sees("B against A", 30)
        await user.press("escape", "g")
        await user.sees("attempt 1", 5)
        await user.press("escape", "f")
        await user.pilot.pause()
        assert user.app.form.spec() == prunelab.load_spec(study_spec)


async def test_stop_resume_a_failure_and_a_models_export(runs, study_spec, probe_spec):
    async with using(runs, size=(80, 24)) as user:
        await user.load(study_spec | {"iterations": 5000})
        await user.press("r", "s", "n")
        await user.sees("study running")
        await user.press("s", "y")
        await user.sees("study stopped")
        await user.press("l", "u")
        await user.sees("study running")
        await user.load(probe_spec)
        await user.press("r")
        await user.sees("1 queued")
        await user.press("s", "y")
        await user.sees("probe done")
        await user.sees("With 50% removed by wanda", 5)
        await user.answer("e", "model")
        await user.press("enter")
        await user.sees("prune done")
        assert Path("small/model.safetensors").exists()
        await user.answer("e", "model")
        await user.sees("which saved", 5)
        await user.press("enter")
        await user.sees("already exists")


@pytest.mark.parametrize("size", SIZES)
async def test_markup_escape_codes_and_other_scripts_stay_text(runs, probe_spec, monkeypatch, tmp_path, size):
    hostile_probe(probe_spec, monkeypatch, tmp_path)
    async with using(runs, size=size, notifications=True) as user:
        for keys, text in [
            (["l"], "[red]q\\x1b"),
            (["enter"], "[bold]<i>$m"),
            (["4"], "[bold]<i>$m"),
            (["l", "f"], "\\x1b[2J"),
            (["i"], "✗ =1+1 [/INST]"),
        ]:
            await user.press(*keys)
            await user.sees(text, 10)
            assert "\x1b" not in user.screen
        await user.press("g")
        await user.sees("4 of 8", 5)
        seen = ""
        for _ in range(4):
            seen += user.screen
            assert {strip.cell_length for strip in user.app.screen._compositor.render_strips()} == {size[0]}
            await user.press("down")
        assert all(text[:3] in seen for text in OTHER_SCRIPTS)
        await user.press("f")
        await user.sees(f"outcome: {user.app.query_one('ItemsTab').filters['outcome']}", 5)


async def test_the_worst_prompt_is_first_with_both_replies_side_by_side(runs, probe_spec):
    Path("prompts.txt").write_text("\n".join(f"[/INST] \x1b[2J {word}" for word in ("bees", "salt", "rain")))
    prunelab.run(probe_spec, data="prompts.txt", method="magnitude")
    worst = max(read_rows(prunelab.open_run()), key=lambda row: row.along.mean_kl)
    async with using(runs, size=(80, 24)) as user:
        await user.press("l")
        await user.sees("prompts.txt", 10)
        await user.press("enter")
        await user.sees("replies are the same", 10)
        await user.press("i")
        await user.sees(f"KL {worst.along.mean_kl:.3g}, same next token", 10)
        assert re.search(r"original +magnitude 0.5", user.screen)
        assert f"[/INST] \\x1b[2J {worst.messages[0]['content'][-4:]}" in user.screen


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
            ("What would you like", ["p"]),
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
    async with using(runs, size=(80, 24)) as user:
        await user.load(spec | {"device": "cpu", "test_size": 40, "proxy_size": 40, "calibration_size": 32})
        await user.press("3", "space", "up", "left")
        await user.sees("at most 59% of the FLOPs", 5)
        assert (user.app.form.spec().size, user.app.form.spec().flops) == (None, 0.59)
        await user.press("r")
        await user.sees("shrink done")
        (searched,) = all_runs(runs)
        frontier = searched.result["frontier"]
        await user.press(*["left"] * len(frontier), "right")
        await user.sees(f"‹ 2 of {len(frontier)} ›", 5)
        assert re.search(r"% smaller, .* points (lost|gained)(?s:.*)channels +[▁-█]", user.screen)
        await user.answer("x", "second")
        await user.sees("‹ 1 of 1 ›")
        await user.sees("shrink done")
    kept = [block.mlp.fc2.in_features for block in prunelab.load_pruned("second").blocks]
    assert kept == frontier[1]["steps"][0]["keep"]
