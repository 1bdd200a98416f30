import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import command, flags, json_of

pytestmark = pytest.mark.slow


def test_help_and_the_screen_load_no_torch():
    script = (
        "import sys, prunelab, prunelab_tui.app, prunelab.report.compare, prunelab.features\n"
        "from prunelab.cli.app import app\n"
        "app(['study', '--help'], standalone_mode=False); prunelab.start, prunelab.run\n"
        "assert not {'torch', 'transformers', 'timm', 'datasets'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == 0


def test_a_job_its_json_and_the_commands_on_its_run(study_spec):
    done = command(*flags(study_spec), "--json")
    result = json.loads(done.stdout)
    assert {"run", "path", "status", "dense_accuracy", "cells", "verdict"} <= set(result)
    assert {"feature", "kappa", "sparsity", "seed", "accuracy", "selection_hash"} <= set(result["cells"][0])
    assert ("A5, 80% removed" in done.stderr, "\x1b" in done.stderr) == (True, False)
    assert json_of("attach", result["run"][:-2]) == json_of("resume", "last") == result
    brief, verbose = (command("attach", "last", *more).stdout for more in ([], ["--verbose"]))
    assert re.match(r"(Warning: .*\n)*Removing 80% of the channels by magnitude takes accuracy from", brief)
    assert (brief.count("\n──"), "Escape from the plateau" in verbose, "not tested" in verbose) == (1, True, True)
    assert [each["run"] for each in json_of("runs")] == json_of("rm", "last")["removed"] == [result["run"]]
    assert json_of("runs") == []


def test_a_terminal_gets_progress_bars(prune_spec):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "prunelab", *map(str, flags(prune_spec))]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        seen = b""
        while b"writes a page" not in seen and b"Error" not in seen:
            seen += os.read(ours, 65536)
        assert b"50% of the blocks' weights are zero" in process.stdout.read()
    assert "━" in seen.decode()


def test_a_gate_that_could_measure_nothing_exits_with_3(probe_spec):
    done = command(*flags(probe_spec), "--no-recovery", "--max-dissociation", "50%", "--json")
    (result,) = json.loads(done.stdout)["results"]
    assert (done.returncode, "no answer right in both formats" in " ".join(done.stderr.split())) == (3, True)
    assert {
        "language",
        "method",
        "sparsity",
        "items",
        "paired",
        "choice_only",
        "lost",
        "dissociation",
        "verdict",
    } <= set(result)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "plateau-demo", "--set", "sparsity=70"], "Did you mean 0.7"),
        (["study", "--model", "digits-vit"], "data: missing"),
        (["attach", "last"], "There is no run"),
        (["prune", "--model", "./[/red]\x1b[2J", "--method", "wanda", "--sparsity", "0.5"], "[/red]\\x1b[2J"),
        ([], "needs a terminal"),
    ],
)
def test_bad_input_exits_with_2_in_a_line_or_two(words, message):
    done = command(*words)
    assert (done.returncode, message in done.stderr, done.stdout) == (2, True, "")
    assert len(done.stderr.splitlines()) <= 2
    assert not Path("runs").exists()


def test_a_dry_run_starts_nothing():
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert json_of("run", "plateau-paper", "--dry-run", "--seed", 4, env=offline)["work"]["cells"] == 36
    assert not Path("runs").exists()


def test_doctor_and_inspect(llama):
    assert json_of("doctor")["folders"]["runs"]["free_bytes"] > 0
    assert "4 × model.layers.*.mlp.down_proj (32 × 64)" in command("inspect", llama).stdout


def test_doctors_check_has_a_line_for_each_job_and_ends_with_the_bug_report(monkeypatch):
    from typer.testing import CliRunner

    from prunelab import selfcheck
    from prunelab.cli.app import app

    monkeypatch.setattr(selfcheck, "CHECKS", [each for each in selfcheck.CHECKS if each.detached][:1])
    done = CliRunner().invoke(app, ["doctor", "--check", "--device", "cpu"])
    _, line, _, heading, _, verdict, versions, *_ = done.stdout.splitlines()
    assert (done.exit_code, line, heading) == (0, "ok     a run in the background", "For a bug report, paste this:")
    assert (verdict, "torch" in versions) == ("prunelab doctor --check on the CPU: 1 of 1 passed", True)


def test_doctors_check_says_that_a_run_was_interrupted(tmp_path, monkeypatch):
    from prunelab import selfcheck

    monkeypatch.setattr("prunelab.api.run", lambda *_, **__: {"status": "interrupted"})
    check = next(each for each in selfcheck.CHECKS if each.name == "zeros by Wanda")
    assert selfcheck.run_check(check, selfcheck.Models(tmp_path), None).error.startswith("The run was interrupted.")


def test_the_shell_completes_presets():
    asking = {"_PRUNELAB_COMPLETE": "complete_bash", "COMP_WORDS": "prunelab run plateau-d", "COMP_CWORD": "2"}
    assert command(env=os.environ | asking).stdout.split() == ["plateau-demo"]
