"""prunelab beside a plain baseline, on random weights of real size. It needs no network.

python benchmarks/gpu.py [wanda] [sparsegpt] [reconstruct] [gptq] [streamed] [ranks] [probe] [search]

The decoder has the shape of Qwen3-8B, and the image model that of ViT-Small at 224 px. A side stops after the unit of
work in which its time runs out, so that each part takes under 8 minutes; speeds are then compared by the unit.
"""

import argparse
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from common import baselines
from common.commands import compare as compare_commands
from common.large_models import write_random_checkpoint

from prunelab.calibration.batches import Calibration, windows_per_batch
from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.probe import load_sources
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.evaluate.backend import Decoding
from prunelab.evaluate.prompts import Prompter
from prunelab.evaluate.questions.items import make_items
from prunelab.features import Fusion, selection_hash
from prunelab.hardware.determinism import exact_kernels
from prunelab.hardware.devices import (
    device_name,
    pick_device,
    pick_dtype,
    release_memory,
    synchronize,
)
from prunelab.models.kinds.image import wrap_image_model
from prunelab.optimizers import DungBeetles
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.suites.questions import BATCH_QUESTIONS, QuestionRunner
from prunelab.progress import Progress
from prunelab.runs.gpus import gpu_loads
from prunelab.selfcheck.models import QWEN3_8B, narrowed, random_decoder, trained_tokenizer
from prunelab.specs.probing import Prompts
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.steps import ChannelsSpec, UnstructuredSpec
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise import QuantiseStep
from prunelab.steps.structured.channels import ChannelsStep
from prunelab.steps.structured.scorers import channel_scores
from prunelab.steps.unstructured import UnstructuredStep
from prunelab.structure.cuts import Cut
from prunelab.study.search import GPU_LAUNCH, RACE_BATCH, Race
from prunelab.tasks.image_evaluator import ChannelEvaluator, LabelledImages

WINDOWS, WINDOW, SPARSITY = 128, 2048, 0.5
COMMAND_BLOCKS = 3
ANSWER_TOKENS = 16
PROXY_IMAGES, POPULATION, ITERATIONS = 512, 30, 20  # as in the preset plateau-paper

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("parts", nargs="*", help="all by default")
parser.add_argument("--device", default="auto")
parser.add_argument("--seconds", type=float, default=180, help="for each side of a part")
parser.add_argument("--blocks", type=int, default=QWEN3_8B["num_hidden_layers"], help="of the decoder")
parser.add_argument(
    "--smaller", type=int, default=1, help="divide the sizes by this, up to 32, to try the script itself"
)
args = parser.parse_args()
device = pick_device(args.device)
hardware, dtype = "cpu" if device.type == "cpu" else "gpu", pick_dtype("auto", device)


class OutOfTime(BaseException):
    pass


@dataclass
class Clock(Progress):
    start: float
    units: int = 0

    def count(self, units):
        self.units += units
        if time.perf_counter() - self.start > args.seconds:
            raise OutOfTime

    def block(self, index, error):
        self.count(1)


def measure(name, unit, work):
    """Prints a line, and returns the seconds for a unit."""
    release_memory()
    loads, done = [], threading.Event()

    def watch():
        while not done.wait(0.1):
            loads.extend(load.utilisation for card, load in gpu_loads().items() if card == str(device))

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    threading.Thread(target=watch, daemon=True).start()
    synchronize(device)
    clock = Clock(time.perf_counter())
    with suppress(OutOfTime), torch.no_grad(), exact_kernels(device):
        work(clock)
    synchronize(device)
    seconds = time.perf_counter() - clock.start
    done.set()
    peak = f"{torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB" if device.type == "cuda" else "not measured"
    busy = f"{np.mean(loads):.0%}" if loads else "not measured"
    print(f"  {name:9}{seconds:7.1f} s for {clock.units} {unit}; peak {peak}; card busy {busy}", flush=True)
    return seconds / clock.units


def compare(unit, ours, theirs):
    """Each makes its model, which is not timed, and returns its work. The baseline's work yields its units."""
    mine = measure("prunelab", unit, ours())
    plain = theirs()
    other = measure("baseline", unit, lambda clock: [clock.count(units) for units in plain])
    print(f"  {other / mine:.1f}× as fast as the baseline", flush=True)


def decoder(home):
    tokenizer = trained_tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8"), 1000)
    shape = narrowed(QWEN3_8B, args.smaller) | {"num_hidden_layers": args.blocks}
    with device:  # drawing 8B weights on the host takes minutes
        model = random_decoder(shape, tokenizer, dtype)
    model.module.to(home)
    return model


def pruning(step, spec, baseline, *settings):
    shape = (WINDOWS // args.smaller, WINDOW // args.smaller)
    windows = torch.randint(QWEN3_8B["vocab_size"] // args.smaller, shape, generator=torch.Generator().manual_seed(0))
    calibration = Calibration(windows, windows_per_batch(hardware, windows.shape[1]))

    def ours():
        model = decoder("cpu")
        inputs = StepInputs(lambda: calibration, device, dtype)
        tensors = step(spec, inputs).check(model, set()).tensors
        return lambda clock: step(spec, replace(inputs, progress=clock, checkpoints=Checkpoints(None, clock))).apply(
            model, tensors
        )

    compare("blocks", ours, lambda: baseline(decoder("cpu").module, windows, device, *settings))


def whole_commands(*variants):
    """Quantises the first blocks of the decoder to a file, under each set of flags."""
    with tempfile.TemporaryDirectory() as name:
        text = Path(name, "text.txt")
        text.write_text(BUILT_IN_TEXT.read_text(encoding="utf-8") * 100, encoding="utf-8")
        model = Path(name, "model")
        write_random_checkpoint(model, "qwen3-8b" if args.smaller == 1 else "small", min(args.blocks, COMMAND_BLOCKS))
        words = ["prune", "--quantise", "Q4_0", "--out", "out.gguf", "--calibration", str(text)]
        words += ["--calibration-samples", str(WINDOWS // args.smaller), "--window", str(WINDOW // args.smaller)]
        compare_commands([*words, "--batch-size", str(max(1, 8 // args.smaller))], str(model), *variants)


def probe():
    model = decoder(device)
    prompter, backend = Prompter(model.tokenizer, Prompts()), InProcess(model)
    asker = QuestionRunner(backend, prompter, Decoding(ANSWER_TOKENS, beams=5, samples=10))
    items = make_items(load_sources(["builtin"]).questions[0], max(2, 60 // args.smaller), 0)
    queries, size, mine, other = list(map(asker.query, items)), BATCH_QUESTIONS[hardware], [], []

    def ours(clock):
        for start in range(0, len(queries), size):
            replies = backend.answer(queries[start : start + size], prompter, asker.decoding)
            mine.extend(score for reply in replies for score in reply.scores.sums)
            clock.count(len(replies))

    texts = [(each.prompt, each.listed, [each.prompt + option for option in each.options]) for each in queries]
    plain = partial(baselines.probe, model.module, model.tokenizer, texts, list(backend.stops), ANSWER_TOKENS, other)
    backend.answer(queries[:1], prompter, asker.decoding)  # the libraries start up
    compare("questions", lambda: ours, plain)
    print(
        f"  the options' scores differ by {np.median([abs(a / b - 1) for a, b in zip(mine, other, strict=False)]):.2%}"
    )


def search():
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, "num_labels": 10}
    torch.manual_seed(0)
    config = transformers.ViTConfig(num_hidden_layers=max(2, 12 // args.smaller), initializer_range=0.05, **sizes)
    model = wrap_image_model(transformers.ViTForImageClassification(config), transformers.ViTImageProcessor())
    model.ready(device, dtype)
    pixels = torch.randn(PROXY_IMAGES // args.smaller, 3, 224, 224).to(device, dtype)
    labels = torch.cat([model.logits(batch).argmax(1) for batch in pixels.split(64)])  # the dense model's own
    fusion, asked, accuracies = Fusion("A5", channel_scores("magnitude", model.groups, list), SPARSITY, 0), {}, []
    evaluator = ChannelEvaluator(model, LabelledImages(pixels, labels.cpu()), RACE_BATCH[hardware], repeated=True)
    launch = 1 if hardware == "cpu" else GPU_LAUNCH
    race = Race(evaluator, lambda kept: [Cut(torch.as_tensor(each)) for each in kept], racing=True, launch=launch)

    def ours(clock):
        budget = max(4, POPULATION // args.smaller), max(1, ITERATIONS // args.smaller)
        beetles = DungBeetles(fusion.lower, fusion.upper, *budget, 0)
        while not beetles.done:
            selections = [fusion.select(point) for point in beetles.ask()]
            beetles.tell(race.costs(selections))
            asked.update({selection_hash(each): each for each in selections})
            clock.count(len(asked) - clock.units)

    names = {module: name for name, module in model.module.named_modules()}
    layers = [(names[group.producers[0]], group.name) for group in model.groups]
    plain = partial(baselines.search, model.module, layers, asked.values(), pixels, labels, accuracies)
    compare("candidates", lambda: ours, plain)
    print(f"  best accuracy: {race.leader_accuracy:.3f} with racing, {max(accuracies):.3f} without")


PARTS = {
    "wanda": partial(
        pruning, UnstructuredStep, UnstructuredSpec(method="wanda", sparsity=SPARSITY), baselines.wanda, SPARSITY
    ),
    "sparsegpt": partial(
        pruning, UnstructuredStep, UnstructuredSpec(sparsity=SPARSITY, polish_steps=0), baselines.sparsegpt, SPARSITY
    ),
    "reconstruct": partial(
        pruning, ChannelsStep, ChannelsSpec(sparsity=SPARSITY, widths="uniform"), baselines.reconstruct, SPARSITY
    ),
    "gptq": partial(pruning, QuantiseStep, QuantiseSpec(type="W4A16"), baselines.gptq),
    "streamed": partial(whole_commands, f"--device {device} --stream never", f"--device {device} --stream always"),
    "ranks": partial(whole_commands, f"--device {device}", f"--device {'cpu:0,cpu:1' if hardware == 'cpu' else 'all'}"),
    "probe": probe,
    "search": search,
}
if unknown := set(args.parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
if device.type == "cpu" and args.smaller == 1:
    parser.error("this needs a GPU. To try the script itself on the CPU, add --smaller 32")
if device.type == "cuda":
    torch.cuda.set_device(device)
print(f"{device_name(device)}, {dtype}, torch {torch.__version__}, transformers {transformers.__version__}")
for part in args.parts or PARTS:
    print(part, flush=True)
    PARTS[part]()
