"""The names and forms under which a checkpoint stores a model's tensors, which may be renamed, fused or split."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator

from torch import Tensor, nn

from prunelab.models.base import Model
from prunelab.structure.layers import any_index


class NotStored(LookupError):
    """The checkpoint has this tensor in a form that cannot be traced."""


class AnyBlockNames(Container[str]):
    """The stored names, matched whatever their block's index, since removing a block renumbers the later ones."""

    def __init__(self, stored: Iterable[str]) -> None:
        self.like = {any_index(name): name for name in stored}

    def __contains__(self, name: object) -> bool:
        return any_index(str(name)) in self.like


def stored_form(model: Model, names: set[str], stored: Container[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield these tensors as they are stored, a module at a time, with the neighbours that they may be fused with."""
    state = model.module.state_dict(keep_vars=True)
    chosen = {id(state[name]) for name in names if name in state}
    uses = Counter(map(id, state.values()))
    by_module: dict[str, dict[str, Tensor]] = {}
    for name, tensor in state.items():
        by_module.setdefault(name.rsplit(".", 2)[0], {})[name] = tensor
    for members in by_module.values():
        if not any(id(tensor) in chosen for tensor in members.values()):
            continue
        for name in [name for name, tensor in members.items() if uses[id(tensor)] > 1]:
            # Of tied tensors a checkpoint may hold any one.
            yield from _matched(model, {name: members.pop(name).detach()}, stored) or []
        if (matched := _matched(model, {name: tensor.detach() for name, tensor in members.items()}, stored)) is None:
            raise NotStored(next(iter(members)))
        yield from matched


def loaded_names(model: Model, stored: Container[str], module: nn.Module | None = None) -> set[str]:
    """Return the names of the stored tensors that the model is loaded from, or another `module` of its class."""
    state = {name: tensor.to("meta") for name, tensor in (module or model.module).state_dict().items()}
    return {_stored_name(model, name, stored) for form in _forms(model, state) for name in form} - {""}


def stored_names(model: Model, name: str, stored: Container[str]) -> list[str]:
    """Return the name that one tensor is stored under as it is, or the names of its experts' tensors."""
    tensor = model.module.get_parameter(name).detach().to("meta")
    matched = _matched(model, {name: tensor}, stored)
    if not matched or (tensor.dim() < 3 and matched[0][1] is not tensor):
        raise NotStored(name)
    return [key for key, _ in matched]


def _matched(model: Model, tensors: dict[str, Tensor], stored: Container[str]) -> list[tuple[str, Tensor]] | None:
    for form in _forms(model, tensors):
        named = [(_stored_name(model, name, stored), tensor) for name, tensor in form.items()]
        if all(name for name, _ in named):
            return named
    return None


def _forms(model: Model, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return the tensors as the library would save them, and as they are."""
    if model.library != "transformers":
        return [tensors]
    from transformers.core_model_loading import revert_weight_conversion

    return [revert_weight_conversion(model.module, dict(tensors)), tensors]


def _stored_name(model: Model, name: str, stored: Container[str]) -> str:
    # The checkpoint of a bare body lacks the prefix that its tensors have under a head, and the other way round.
    prefix = f"{getattr(model.module, 'base_model_prefix', '')}."
    return next((key for key in (name, name.removeprefix(prefix), prefix + name) if key in stored), "")
