"""Making a model round its layers' inputs as its runtime will, so that what is measured includes that."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunelab.models.base import Model
from prunelab.quantisation.inputs import Int8Linear, rounded_to_fp4, rounded_to_fp8
from prunelab.structure.expert_inputs import ExpertInputs
from prunelab.structure.matrices import Matrix

Rounding = Callable[[Tensor], Tensor]


def round_inputs(model: Model, input_types: Mapping[Matrix, str | None]) -> None:
    """Round the inputs of these matrices to these types from now on. FP4 needs `model.input_scales`."""
    by_owner: dict[nn.Module, dict[Matrix, Rounding]] = {}
    for matrix, input_type in input_types.items():
        if input_type == "uint8":  # ONNX's export knows such a layer by its class.
            matrix.owner.__class__ = Int8Linear
        elif input_type:
            rounding: Rounding = rounded_to_fp8
            if input_type == "fp4":
                rounding = partial(rounded_to_fp4, global_scale=model.input_scales[matrix.tensor_name])
            by_owner.setdefault(matrix.owner, {})[matrix] = rounding
    for owner, roundings in by_owner.items():
        if isinstance(owner, nn.Linear):
            (rounding,) = roundings.values()
            owner.register_forward_pre_hook(partial(_rounded_input, rounding))
        else:
            owner.forward = partial(_run_experts, owner, roundings)


def _rounded_input(rounding: Rounding, layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return rounding(args[0])


def _run_experts(owner: nn.Module, roundings: Mapping[Matrix, Rounding], *args: Any, **kwargs: Any) -> Any:
    # The experts are known by their addresses, which change whenever the block moves to another device.
    return ExpertInputs(list(roundings), lambda matrix, x: roundings[matrix](x)).forward(owner, *args, **kwargs)
