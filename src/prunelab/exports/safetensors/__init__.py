"""The source's own format. Its files are copied as they are, and only what a step changed is patched."""

from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor

from prunelab.errors import InputError, RunError
from prunelab.exports.base import Export, PlannedChanges, RuntimeSetup, require_outputs
from prunelab.exports.safetensors.patching import loads_as, write_patched
from prunelab.exports.safetensors.shapes import head_edits, stock_shape
from prunelab.exports.safetensors.tokenizer import renumbered, write_tokenizer
from prunelab.exports.side_files import copy_side_files, fetch_licence, left_behind, rewrite_json
from prunelab.files import RECORD, Json, write_json
from prunelab.hardware.devices import dtype_name
from prunelab.models.base import Model, TextModel
from prunelab.models.configs import Edits, edited_config
from prunelab.models.shapes import shape_of
from prunelab.models.source import Source
from prunelab.models.stored import compact, plain_checkpoint, stored_tensors, weight_files, weights_dtype
from prunelab.models.stored_names import NotStored, loaded_names, stored_form
from prunelab.progress import SILENT, Progress
from prunelab.results.prune import RuntimeCheck
from prunelab.specs.jobs import FORMAT
from prunelab.structure.cuts import Group, installed, resizing, with_cuts
from prunelab.structure.head_sizes import FULL_SIZE, require_projections
from prunelab.structure.layers import cast_weights

MAX_FILES_NAMED = 20
SAVE_ANEW = "To save the model anew from memory, give --stream never."


class SafetensorsExport(Export):
    def check(self, model: Model, planned: PlannedChanges, progress: Progress = SILENT) -> list[str]:
        notes = super().check(model, planned)
        if not (source := model.source):
            return notes
        notes += fetch_licence(source)
        if left := left_behind(source):
            more = f", and {len(left) - MAX_FILES_NAMED} more" if len(left) > MAX_FILES_NAMED else ""
            notes.append(f"Not copied into the export: {', '.join(left[:MAX_FILES_NAMED])}{more}.")
        with plain_checkpoint(source) as stock:
            return notes + _check_tensors(model, source, planned.tensors, stored_tensors(stock))

    def write(self, model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
        """Shapes that the config cannot express are saved padded to ones that it can, and then without those zeros."""
        casts = model.source is not None and dtype != weights_dtype(model.source)
        changed = set(model.module.state_dict()) if casts else set(model.changed)
        pruned_shape = shape_of(model)
        generation_edits = model.generation_edits()
        cut_heads, narrow_heads = model.cut_heads, model.narrow_heads
        with ExitStack() as padding:
            if (edits := head_edits(model)) is None:
                for group in cut_heads:
                    padding.enter_context(installed(group.restored()))
                for group in narrow_heads:  # They are not rescaled, so that loading gives the same bits.
                    full = getattr(group.consumer, FULL_SIZE)
                    padding.enter_context(installed(require_projections(group, model.traced_pass).resized(full)))
            else:
                pruned_shape = {key: value for key, value in pruned_shape.items() if key not in ("heads", "head_sizes")}
            stock = stock_shape(model, edits)
            resized: list[Group] = [*cut_heads, *narrow_heads]
            if stock.widths:
                padding.enter_context(with_cuts(model.resizable, resizing(model.resizable, stock.widths)))
                resized += model.resizable
            changed |= model.tensor_names([module for group in resized for module in group.modules])
            written = _write_weights(model, path, dtype, changed, casts)
            if model.source:
                copy_side_files(model.source, path)
                _patch_tokens(model, path)
        _patch_config(path, model.adapter_edits | model.config_edits | stock.edits, dtype if casts else None)
        rewrite_json(path / "generation_config.json", lambda config: config | generation_edits)
        is_stock = pruned_shape.keys() <= {"channels"} and stock.widths in (None, pruned_shape.get("channels"))
        if stock.widths:
            record = record | {"widths": pruned_shape["channels"], "stock_widths": stock.widths}
        if not is_stock:
            compact(weight_files(Source(path.name, path, "")), written)
            record = record | pruned_shape
        write_json(path / RECORD, record | {"needs_load_pruned": not is_stock, "format": FORMAT})

    def verify(self, model: Model, path: Path, setup: RuntimeSetup) -> RuntimeCheck:
        loaded = reopened(model, path)
        ours, theirs = model.module.state_dict(), loaded.module.state_dict()
        has_same_tensors = all(name in theirs and loads_as(tensor, theirs[name]) for name, tensor in ours.items())
        if not has_same_tensors or loaded.input_scales != model.input_scales:
            raise RunError("The saved model does not load back as it was, so it was not kept. Please report this.")
        require_outputs(self.format.name, model, loaded.logits, model.examples)
        return RuntimeCheck(runtime=model.library)


def reopened(model: Model, draft: Path) -> Model:
    # The code of a caller's own model has run already.
    trusted = model.source.trust_remote_code if model.source else bool(getattr(model.module, "_auto_class", None))
    return model.reopened(Source(draft.name, draft, "", trust_remote_code=trusted))


def _check_tensors(model: Model, source: Source, tensors: set[str], stored: dict[str, Tensor]) -> list[str]:
    name = type(model.module).__name__
    try:
        for key, ours in stored_form(model, tensors - model.changed, stored):
            if ours.shape == stored[key].shape and not loads_as(ours, stored[key]):
                raise InputError(f"{name} changes its own weights as it runs, such as {key}, so it cannot be exported.")
    except NotStored as error:
        if sum(map(torch.numel, stored.values())) > sum(map(torch.numel, model.module.state_dict().values())):
            raise InputError(
                f"Cannot tell where {source.name} keeps {error}, so an export would lose tensors."
            ) from None
        if model.is_streamed:
            raise InputError(f"Cannot tell where {source.name} keeps {error}. {SAVE_ANEW}") from None
        return [f"The export's tensors get the names that {model.library} gives them today."]
    # Masks and other old buffers do not count.
    if not (unloaded := sorted(key for key in set(stored) - loaded_names(model, stored) if key.endswith("weight"))):
        return []
    note = f"{name} does not load {len(unloaded)} stored weights, such as {unloaded[0]}."
    try:
        for _ in stored_form(model, model.changed, stored):  # Each tensor may be a copy, so none is kept.
            pass
    except NotStored:  # An adapter may bring a head that its base does not store. The model is then saved anew.
        return [f"{note} The export leaves them out."]
    return [f"{note} They are copied unpruned."]


def _write_weights(model: Model, draft: Path, dtype: torch.dtype, changed: set[str], casts: bool) -> set[str]:
    """Patch the source's files if possible, or else save anew. Return the stored names that came from memory."""
    if model.source:
        unread = model.scratch.deferring() if model.scratch else nullcontext()
        with plain_checkpoint(model.source) as source, unread, suppress(NotStored):
            return write_patched(model, source, draft, changed, casts)
    if model.is_streamed:
        raise RunError(f"This model's tensors cannot be traced to its checkpoint's. {SAVE_ANEW}")
    # Nothing is lost on the way back, since the weights were rounded to `dtype` before they were measured.
    working = model.dtype
    cast_weights(model.module, dtype)
    try:
        model.save(draft)
    finally:
        cast_weights(model.module, working)
    return set(stored_tensors(Source(draft.name, draft, "")))


def _patch_tokens(model: Model, draft: Path) -> None:
    if isinstance(model, TextModel) and model.spelling:
        write_tokenizer(model.tokenizer, draft)
        new_ids = {old: new for new, old in enumerate(model.spelling.kept.tolist())}
        rewrite_json(draft / "generation_config.json", lambda config: renumbered(config, new_ids))


def _patch_config(draft: Path, edits: Edits, dtype: torch.dtype | None) -> None:
    def cast(table: Json, name: str) -> Json:
        inner = {key: cast(value, name) if isinstance(value, dict) else value for key, value in table.items()}
        return inner | {key: name for key in ("dtype", "torch_dtype") if table.get(key)}

    def patched(original: Json) -> Json:
        config = edited_config(cast(original, dtype_name(dtype)) if dtype else original, edits)
        config.pop("transformers_weights", None)  # The export's weights have their usual name.
        return config

    rewrite_json(draft / "config.json", patched)
