"""The types and mixtures of types that a budget search may try."""

from collections.abc import Sequence

from prunelab.errors import InputError
from prunelab.formats import FORMATS
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.step_bases import StepSpec
from prunelab.steps.candidates import CandidateRequest, Candidates, Effort, Phase, StepCandidate
from prunelab.steps.quantise import budget
from prunelab.steps.quantise.tensors import targets_of

SECOND_TRIAL_BITS = 5.6  # among mixed types


def quantise_candidates(request: CandidateRequest) -> Candidates:
    settings, target = request.settings, FORMATS[request.settings.format]
    if not target.schemes:
        raise InputError(f"{target.name} holds no quantised weights. Give another --format.")
    items: list[StepCandidate] = []
    fewest = budget.fewest_bits(targets_of(request.model, target), target) if target.mixes_types else 0
    for options, bits in target.candidates(for_speed=bool(settings.speedup), fewest_bits=fewest):
        spec = QuantiseSpec(**options)
        # The finest type is always offered, so that the step's own check can say why it does not fit.
        if not items or not spec.type or spec.type in request.rules.types:
            items.append(StepCandidate(spec, 16 - bits, 4.0**-bits))
    # Where one type is no faster, the other may be.
    second = 0.0 if len(items) == 2 else min(1.0, (16 - SECOND_TRIAL_BITS) / items[-1].amount)
    return Candidates(
        items,
        Phase.QUANTISATION,
        _configure,
        # Quantising saves no FLOPs, so a search for fewer would never choose it.
        is_required=target.always_quantises or bool(settings.flops and QuantiseSpec.name in settings.use),
        scales_the_rest=True,
        is_recoverable=False,
        trial_depths=(1.0, second),
        fill_size=lambda spec, max_bytes: QuantiseSpec(size=max_bytes) if spec.bits else spec,
    )


def _configure(spec: QuantiseSpec, recipe: Sequence[StepSpec], effort: Effort) -> StepSpec:
    if effort.is_quick:
        return effort.with_calibration(spec, effort.sizes.quick, quick=spec.is_coarse or None)
    gains_from_data = spec.is_coarse or (spec.scheme and spec.scheme.input_type)
    return effort.with_calibration(spec, effort.sizes.quantising if gains_from_data else effort.sizes.quick)
