"""Each guide's commands, as they are written, on tiny models that lie in folders named as the hub's.

Only sizes are added to a command. Runs execute in this process, since a worker would import torch for each.
"""

import asyncio
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

import prunelab
from prunelab import engine
from prunelab.cli.app import app
from prunelab.data.images.loading import load_images
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.models.kinds.language import LanguageModel
from prunelab.runs.folder import find_run
from tests import kinds, tiny
from tests.exports import tokenizers

ROOT = Path(__file__).parents[1]
GUIDES = {path.stem: path.read_text() for path in sorted(ROOT.glob("docs/guides/*.md")) if "```sh" in path.read_text()}
STUDY = "--seeds 1 --population 4 --iterations 1 --proxy-size 32 --calibration-size 16 --baselines random"
PROBE = "--limit 4 --max-new-tokens 3 --no-recovery"
# By words of the command; the first entry that fits is added.
SMALL = {
    "--slurm": "--dry-run",  # tests/runs/test_slurm.py submits to a real one
    "cuda:0": "--dry-run",
    "--device all": "--device cpu --calibration builtin --window 32 --calibration-samples 2",  # see test_ranks.py
    "run plateau-demo": "--set seeds=1 --set iterations=1 --set test_size=50 --set features=V1a,A5",
    "run illusion-demo": "--set limit=4 --set recovery=false",
    "finetune": "--image-size 16 --epochs 1",
    "--speedup": "--use quantise",
    "shrink --model digits-vit": "--use channels --iterations 0 --test-size 50 --proxy-size 50 --calibration-size 64",
    "shrink": "--use quantise --test-size 2 --proxy-size 2 --calibration-samples 2",
    "prunelab study": STUDY,
    "--method wanda,sparsegpt": f"{PROBE} --calibration-samples 2 --window 32",
    "prunelab probe": PROBE,
    "--out files": "--calibration builtin --window 32 --calibration-samples 2",
    "--window 512": "--window 32 --calibration-samples 2",
}
NOT_RUN = ("pip", "hf", "llama-server", "torchrun")  # tests/runs/test_ranks.py uses torchrun
MAY_MISS = ("--speedup", "--max-kl", "--point")  # a random model is not held to these


def commands_in(text):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    return [line for line in blocks.replace("\\\n", "").splitlines() if line.strip()]


def with_flags(words, added):
    """A flag may be given only once, so an added one takes the place of the guide's."""
    for flag in {each for each in added if each.startswith("--") and each != "--set"} & set(words):
        del words[words.index(flag) : words.index(flag) + 2]
    return words + added


@pytest.fixture(scope="module")
def files(tmp_path_factory, vit):
    folder = tmp_path_factory.mktemp("guides")
    digits = load_images("digits").test.take(slice(300))
    for number, (image, label) in enumerate(zip(digits.images(), digits.labels, strict=True)):
        (folder / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        image.save(folder / f"photos/{label}/{number}.png")
    kinds.store("Dinov2Model", folder / "facebook/dinov2-small")
    shutil.copytree(vit, folder / "fitted")
    tokenizer = tokenizers.tokenizer("digits")
    tokenizer.chat_template = tiny.TEMPLATE
    for seed, name in enumerate(["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "../compressed"]):
        module = tiny.language_model(seed=seed, vocab_size=len(tokenizer)).module
        (folder / "HuggingFaceTB" / name).mkdir(parents=True)
        LanguageModel(module, tokenizer).save(folder / "HuggingFaceTB" / name)
    shutil.copy(BUILT_IN_TEXT, folder / "notes.txt")
    (folder / "prompts.txt").write_text("\n".join(f"Name {number} colours." for number in range(12)))
    rows = [f"Bridge {n} opened in {1900 + n}.,When did bridge {n} open?,{1900 + n}" for n in range(24)]
    (folder / "questions.csv").write_text("\n".join(["passage,question,answer", *rows]))
    return folder


@pytest.fixture
def in_this_process(monkeypatch):
    async def start(spec, *, runs_dir):
        return find_run((await asyncio.to_thread(prunelab.run, spec, runs_dir=runs_dir))["run"], runs_dir)

    monkeypatch.setattr(engine, "start", start)


@pytest.mark.slow
@pytest.mark.parametrize("name", GUIDES)
@pytest.mark.usefixtures("in_this_process", "brief_search")
def test_a_guides_commands_run(name, files, monkeypatch):
    makes_its_own = ["fitted"] if "--out fitted" in GUIDES[name] else []
    shutil.copytree(files, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(*makes_its_own))
    monkeypatch.syspath_prepend(Path.cwd())
    for line in commands_in(GUIDES[name]):
        if line.startswith(NOT_RUN):
            continue
        if "prunelab " not in line:
            subprocess.run(["sh", "-c", line], check=True)
            continue
        small = next((more for words, more in SMALL.items() if words in line), "")
        words = with_flags(shlex.split(line.partition("prunelab ")[2]), shlex.split(small))
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code in (0, *[3] * any(flag in words for flag in MAY_MISS)), (line, done.stderr)
        if "--out" in words:
            assert Path(words[words.index("--out") + 1]).exists(), line


def test_the_readmes_commands_are_a_guides():
    shown = [line for line in commands_in((ROOT / "README.md").read_text()) if line.startswith("prunelab ")]
    tested = [line for text in GUIDES.values() for line in commands_in(text)]
    assert shown and [line for line in shown if not any(each.startswith(line) for each in tested)] == []
