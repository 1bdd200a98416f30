"""The source's own format. Its files are copied as they are, and only what a step changed is patched."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from prunelab.errors import InputError, RunError
from prunelab.exports.base import PlannedChanges, RuntimeSetup, require_outputs
from prunelab.exports.heads import head_edits
from prunelab.exports.local_paths import without_local_paths
from prunelab.exports.names import AnyNumber, NotStored, loaded_names, stored_form
from prunelab.exports.side_files import copy_side_files, left_behind
from prunelab.exports.tokenizer import renumbered, write_tokenizer
from prunelab.exports.widths import stock_shape
from prunelab.files import RECORD, Json, read_json, write_json
from prunelab.hardware.devices import dtype_name
from prunelab.models.base import Model, ReadsText
from prunelab.models.compact import compact
from prunelab.models.configs import Edits, edited
from prunelab.models.shapes import shape_of
from prunelab.models.source import Source, fetch_side_files
from prunelab.models.stored import (
    INDEXES,
    as_stock,
    file_metadata,
    read_tensors,
    stored_tensors,
    weight_files,
    weights_dtype,
)
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.specs.jobs import FORMAT
from prunelab.structure.cuts import installed, resizing, with_cuts
from prunelab.structure.head_sizes import FULL_SIZE, found_again
from prunelab.structure.layers import any_index, cast_weights

FILE = ""
FILES_NAMED = 20


def check(model: Model, planned: PlannedChanges) -> list[str]:
    if not (source := model.source):
        return []
    notes = [] if fetch_side_files(source) else ["The hub cannot be reached, so the export may lack its licence file."]
    if left := left_behind(source):
        more = f", and {len(left) - FILES_NAMED} more" if len(left) > FILES_NAMED else ""
        notes.append(f"Not copied into the export: {', '.join(left[:FILES_NAMED])}{more}.")
    with as_stock(source) as stock:
        return notes + _check_tensors(model, source, planned.tensors, stored_tensors(stock))


def _check_tensors(model: Model, source: Source, tensors: set[str], stored: dict[str, Tensor]) -> list[str]:
    name, state = type(model.module).__name__, model.module.state_dict(keep_vars=True)
    try:
        forms = stored_form(model, tensors - model.changed, stored)
        altered = next((key for key, ours in forms if _is_altered(ours, stored[key])), None)
    except NotStored as error:
        if sum(map(torch.numel, stored.values())) > sum(map(torch.numel, state.values())):
            raise InputError(
                f"Cannot tell where {source.name} keeps {error}, so an export would lose tensors."
            ) from None
        return [f"The export's tensors get the names that {model.library} gives them today."]
    if altered:
        raise InputError(f"{name} changes its own weights as it runs, such as {altered}, so it cannot be exported.")
    unloaded = sorted(set(stored) - loaded_names(model, stored))
    if not (unloaded := [key for key in unloaded if key.endswith("weight")]):  # not masks and other old buffers
        return []
    fate = "They are copied unpruned." if _is_stored(model, model.changed, stored) else "The export leaves them out."
    return [f"{name} does not load {len(unloaded)} stored weights, such as {unloaded[0]}. {fate}"]


def _is_stored(model: Model, tensors: set[str], stored: dict[str, Tensor]) -> bool:
    """An adapter may bring a head that its base does not store. The model is then saved anew, and not patched."""
    try:
        for _ in stored_form(model, tensors, stored):
            pass
    except NotStored:
        return False
    return True


def _is_altered(ours: Tensor, stored: Tensor) -> bool:
    return ours.shape == stored.shape and not _same(ours, stored)


def _same(ours: Tensor, stored: Tensor) -> bool:
    """Whether `ours` is the stored tensor as loading gives it."""
    return torch.equal(ours.cpu(), stored.to(ours.dtype))


def write(model: Model, draft: Path, dtype: torch.dtype, record: Json) -> None:
    casts, own = model.source is not None and dtype != weights_dtype(model.source), shape_of(model)
    free = set(model.module.state_dict()) if casts else set(model.changed)
    cut_heads, narrow_heads, generation_edits = model.cut_heads, model.narrow_heads, model.generation_edits()
    with ExitStack() as stack:
        if (edits := head_edits(model)) is None:
            for group in cut_heads:
                stack.enter_context(installed(group.restored()))
            for group in narrow_heads:  # not rescaled, so that loading gives the same bits
                full = getattr(group.consumer, FULL_SIZE)
                stack.enter_context(installed(found_again(group, model.traced_pass).resized(full)))
        else:
            own = {key: value for key, value in own.items() if key not in ("heads", "head_sizes")}
        shape = stock_shape(model, edits)
        if shape.widths:
            stack.enter_context(with_cuts(model.resizable, resizing(model.resizable, shape.widths)))
        resized = [*cut_heads, *narrow_heads, *(model.resizable if shape.widths else [])]
        free |= model.tensor_names([module for group in resized for module in group.modules])
        source, patched = model.source and stack.enter_context(as_stock(model.source)), None
        with suppress(NotStored):
            patched = _write_patched(model, source, draft, free, casts) if source else None
        if patched is None:
            with _in_dtype(model, dtype):
                model.save(draft)
        if model.source:
            copy_side_files(model.source, draft)
            _patch_tokens(model, draft)
    _patch_config(draft, model.adapter_edits | model.config_edits | shape.edits, dtype if casts else None)
    _patch_generation_config(draft, generation_edits)
    is_stock = own.keys() <= {"channels"} and shape.widths in (None, own.get("channels"))
    if not is_stock:
        shards = weight_files(Source(draft.name, draft, ""))
        compact(shards, {name for shard in shards for name in read_tensors(shard)} if patched is None else patched)
    widths = {"widths": own["channels"], "stock_widths": shape.widths} if shape.widths else {}
    write_json(
        draft / RECORD,
        record | widths | ({} if is_stock else own) | {"needs_load_pruned": not is_stock, "format": FORMAT},
    )


@contextmanager
def _in_dtype(model: Model, dtype: torch.dtype) -> Iterator[None]:
    """Nothing is lost on the way back, since the weights were rounded to `dtype` before they were measured."""
    working = model.dtype
    cast_weights(model.module, dtype)
    try:
        yield
    finally:
        cast_weights(model.module, working)


def _write_patched(model: Model, source: Source, draft: Path, free: set[str], casts: bool) -> set[str]:
    """Shard for shard. Only the model's `free` tensors may change; it returns their stored names."""
    stored, shards = stored_tensors(source), weight_files(source)
    moved = AnyNumber(stored)
    ours, places = dict(stored_form(model, free, moved if model.config_edits else stored)), dict[str, str]()
    new = {
        name: _patched(each, stored[moved.like[any_index(name)]], casts)
        for name, each in ours.items()
        if name not in stored
    }
    gone = _gone(model, source, stored)
    stored = {name: each for name, each in stored.items() if name not in gone}
    for number, shard in enumerate(shards, 1):
        tensors = {
            name: _patched(ours.get(name), each, casts)
            for name, each in read_tensors(shard).items()
            if name not in gone
        }
        tensors |= new if number == len(shards) else {}
        if not tensors:
            continue
        file = _file_name(shard, number, len(shards))
        save_file(dict(_unshared(tensors)), draft / file, metadata=without_local_paths(file_metadata(shard)))
        places |= dict.fromkeys(tensors, file)
    written = {name: each for file in set(places.values()) for name, each in read_tensors(draft / file).items()}
    _check_against_source(stored, written, set(ours))
    if len(shards) > 1:
        write_index(draft / INDEXES[0], places, list(written.values()), source.path / INDEXES[0])
    return set(ours)


def _gone(model: Model, source: Source, stored: dict[str, Tensor]) -> set[str]:
    """The stored names that lie past the blocks and experts that are left, which have moved up."""
    if not model.config_edits:
        return set()
    left = loaded_names(model, stored)
    gone = loaded_names(model, stored, model.built({}, source.config)) - left
    numbered = re.compile(r".*?\.\d+\.")
    blocks, blocks_left = ({found[0] for name in names if (found := numbered.match(name))} for names in (gone, left))
    return gone | {name for name in stored if name.startswith(tuple(blocks - blocks_left))}  # old masks, say


def write_index(path: Path, places: dict[str, str], tensors: list[Tensor], original: Path | None = None) -> None:
    sizes = {"total_parameters": sum(map(torch.numel, tensors)), "total_size": sum(each.nbytes for each in tensors)}
    if (
        original
        and original.exists()
        and read_json(original).get("metadata", {}).get("total_size") == sizes["total_size"]
    ):
        shutil.copyfile(original, path)
    else:
        path.write_text(json.dumps({"metadata": sizes, "weight_map": places}, indent=2), encoding="utf-8")


def _file_name(shard: Path, number: int, count: int) -> str:
    if count == 1:
        return "model.safetensors"
    return shard.name if shard.suffix == ".safetensors" else f"model-{number:05d}-of-{count:05d}.safetensors"


def _patched(ours: Tensor | None, stored: Tensor, casts: bool) -> Tensor:
    if ours is None or (not casts and _same(ours, stored)):
        return stored
    cast = ours.to(stored.dtype)
    return ours if casts or not torch.equal(cast.to(ours.dtype), ours) else cast


def _unshared(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """safetensors refuses two names for one piece of memory, as tied weights have."""
    seen = set()
    for name, tensor in tensors.items():
        yield (
            name,
            tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() in seen else tensor.contiguous(),
        )
        seen.add(tensor.data_ptr())


def _check_against_source(source: dict[str, Tensor], written: dict[str, Tensor], changed: set[str]) -> None:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.flatten().contiguous().view(torch.uint8)

    for name, tensor in source.items():
        if name not in written or not (name in changed or torch.equal(bits(tensor), bits(written[name]))):
            raise RunError(f"The export lacks the source's {name}, so it was not kept. Please report this.")


def _patch_tokens(model: Model, draft: Path) -> None:
    if isinstance(model, ReadsText) and model.spelling:
        write_tokenizer(model.tokenizer, draft)
        if (path := draft / "generation_config.json").exists():
            new_ids = {old: new for new, old in enumerate(model.spelling.kept.tolist())}
            write_json(path, renumbered(read_json(path), new_ids))


def _patch_generation_config(draft: Path, edits: Json) -> None:
    if (path := draft / "generation_config.json").exists() and (original := read_json(path)) | edits != original:
        path.write_text(json.dumps(original | edits, indent=2) + "\n", encoding="utf-8")


def _patch_config(draft: Path, edits: Edits, dtype: torch.dtype | None) -> None:
    def cast(table: Json, name: str) -> Json:
        inner = {key: cast(each, name) if isinstance(each, dict) else each for key, each in table.items()}
        return inner | {key: name for key in ("dtype", "torch_dtype") if table.get(key)}

    original = read_json(path := draft / "config.json")
    config = edited(cast(original, dtype_name(dtype)) if dtype else original, edits)
    config.pop("transformers_weights", None)  # the weights have their usual name now
    if config != original:
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def reopened(model: Model, draft: Path) -> Model:
    # The code of a caller's own model has run already.
    trusted = model.source.trust_remote_code if model.source else bool(getattr(model.module, "_auto_class", None))
    return model.reopened(Source(draft.name, draft, "", trust_remote_code=trusted))


def verify(model: Model, draft: Path, setting: RuntimeSetup) -> RuntimeCheck:
    again = reopened(model, draft)
    ours, theirs = model.module.state_dict(), again.module.state_dict()
    if not all(name in theirs and _same(each, theirs[name]) for name, each in ours.items()):
        raise RunError("The saved model does not load back as it was, so it was not kept. Please report this.")
    require_outputs("safetensors", model, again.logits, model.examples)
    return RuntimeCheck(runtime=model.library)


def speeds(dense: Callable[[], Model], model: Model, draft: Path, setting: RuntimeSetup) -> list[Speed]:
    """None of its own: its runtime is the one that the model was timed in already."""
    return []
