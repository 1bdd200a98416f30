"""The time of a workload's steps: their FLOPs and columns, at speeds that are measured on a strip of one block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from prunelab.calibration.memory import DecoderSizes
from prunelab.calibration.sensitivity import SAMPLE_ROWS
from prunelab.estimates.workload import Workload
from prunelab.formats import SUPER_BLOCK, QuantScheme
from prunelab.hardware.kernels import linear
from prunelab.hardware.timing import rate_of
from prunelab.quantisation.gptq import ROWS_AT_ONCE, plainly_rounded
from prunelab.solvers.least_squares import RIDGES
from prunelab.solvers.sparsegpt import sparsegpt
from prunelab.solvers.sweep import factorise
from prunelab.specs.steps import DistilSpec
from prunelab.steps.base import Step

# How often the calibration passes through a block. A pass that ends at an inner layer counts in part.
PASSES = {"Wanda": 2, "SparseGPT": 2, "auto": 3.5, "quantise": 2.75, "reconstruct": 3.25, "taylor": 4, "distil": 4}
GRAM_SHARE = 0.625  # of XᵀX that its strips cover
GENERAL_TOKENS = 5000  # of the built-in text, which both models read
MEASURED_SIDE = {"cpu": 1536, "gpu": 8192}


@dataclass(frozen=True)
class DeviceSpeeds:
    forward: float  # FLOP/s in the working dtype
    float32: float
    cholesky: float
    sweep: Callable[[int, QuantScheme | None], float]  # seconds for a column of so many rows; None is SparseGPT


@cache
def measured_speeds(device: torch.device, dtype: torch.dtype) -> DeviceSpeeds:
    hardware = "cpu" if device.type == "cpu" else "gpu"
    side = MEASURED_SIDE[hardware]
    square = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device)
    working, hessian = square.to(dtype), linear(square, square) + side * torch.eye(side, device=device)
    factor = factorise(hessian[:SUPER_BLOCK, :SUPER_BLOCK], 0.01, "a trial")

    def rate(count: int, run: Callable[[], object]) -> float:
        run()  # The libraries set themselves up for each new shape.
        return rate_of(count, run, device)

    @cache
    def columns_per_second(rows: int, scheme: QuantScheme | None) -> float:
        strip = square.flatten()[: rows * SUPER_BLOCK].view(rows, SUPER_BLOCK)
        if scheme:
            return rate(SUPER_BLOCK, lambda: plainly_rounded(strip, scheme))
        return rate(SUPER_BLOCK, lambda: sparsegpt([strip], factor, 0.5, None))

    def sweep(rows: int, scheme: QuantScheme | None) -> float:
        at_once = min(rows, ROWS_AT_ONCE[hardware])
        return rows / at_once / columns_per_second(at_once, scheme)

    return DeviceSpeeds(
        rate(2 * side**3, lambda: linear(working, working)),
        rate(2 * side**3, lambda: linear(square, square)),
        rate(side**3 // 3, lambda: torch.linalg.cholesky_ex(hessian)),
        sweep,
    )


def seconds_of(work: Workload, speeds: DeviceSpeeds) -> float:
    """Return the time on one device, without the download, the export and its check, or any other text or questions."""
    sizes = work.sizes
    total = 2 * GENERAL_TOKENS * (_forward_flops(sizes) + 2 * sizes.vocabulary * sizes.width) / speeds.forward
    if (scheme := work.scheme) and work.format and work.format.quantises != "blocks":
        total += sizes.shell // sizes.itemsize / sizes.vocabulary * speeds.sweep(sizes.vocabulary, scheme)
    return total + sum(_step_seconds(step, work, speeds) for step in work.steps)


def _shares(sizes: DecoderSizes) -> list[float]:
    """Return the share of the tokens that each of the block's inputs sees."""
    return [1.0] * len(sizes.dense_readers) + [sizes.routed_share] * sizes.expert_readers


def _forward_flops(sizes: DecoderSizes) -> float:
    """Return the FLOPs of one token in all blocks."""
    weights = sum(
        share * inputs * outputs for share, (inputs, outputs) in zip(_shares(sizes), sizes.readers, strict=True)
    )
    return len(sizes.blocks) * 2 * (weights + sizes.window * sizes.width)


def _step_seconds(step: Step, work: Workload, speeds: DeviceSpeeds) -> float:
    sizes, method, spec = work.sizes, step.estimated_as, step.spec
    if not method or not spec.reads_data:
        return 0
    tokens = (spec.samples or sizes.windows) * sizes.window
    passed = tokens * PASSES[method] * (spec.epochs if isinstance(spec, DistilSpec) else 1)
    scheme = work.scheme if spec is work.quantising else None
    if scheme and method != "quantise":
        passed = tokens  # Without a refit, one pass gathers and advances.
    if method == "reconstruct":
        passed += PASSES["taylor"] * min(tokens, SAMPLE_ROWS * sizes.width)
    seconds = passed * _forward_flops(sizes) / speeds.forward
    if method in ("Wanda", "taylor", "distil"):
        return seconds
    for share, (inputs, outputs) in zip(_shares(sizes), sizes.readers, strict=True):
        if method == "reconstruct" and outputs != sizes.width:  # It refits only the layers that end a sublayer.
            continue
        products = 2 * GRAM_SHARE * share * tokens * inputs**2 + inputs**3 + inputs**2 * outputs
        factoring = inputs**3 / 3
        if method == "reconstruct" or (method != "SparseGPT" and share == 1):
            products += 2 * share * tokens * inputs * min(inputs, outputs)
            factoring += (len(RIDGES) + 2) * inputs**3 / 3 + 2 * inputs**2 * outputs
        if method == "reconstruct":  # It solves in float64, and selects instead of sweeping.
            solving = 2 * (factoring + 2 * inputs**2 * (inputs + outputs)) / speeds.cholesky
        else:
            solving = factoring / speeds.cholesky + inputs * speeds.sweep(outputs, scheme)
        products += (
            0 if scheme or method == "reconstruct" else 2 * getattr(spec, "polish_steps", 0) * inputs**2 * outputs
        )
        seconds += len(sizes.blocks) * (products / speeds.float32 + solving)
    return seconds
