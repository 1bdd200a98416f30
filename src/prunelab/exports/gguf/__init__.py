"""A language model as a file for llama.cpp and Ollama."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from prunelab.errors import InputError, RunError
from prunelab.exports.base import Export, ExportRules, PlannedChanges, RuntimeSetup, TensorLimits
from prunelab.exports.gguf import layout, modelfile, runtime, writing
from prunelab.exports.gguf.architecture import ARCHITECTURES, Architecture, family_rules
from prunelab.exports.gguf.own_tensors import own_tensors
from prunelab.exports.gguf.presets import preset_bytes
from prunelab.exports.gguf.tokenizer import embedding_rows, end_tokens
from prunelab.exports.side_files import fetch_licence
from prunelab.files import MODELFILE, PROJECTOR, Json, free_disk, scratch_dir
from prunelab.formats import QuantScheme
from prunelab.hardware.devices import HOST, free_bytes
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel, load_language_model
from prunelab.models.placement import MAX_WEIGHT_SHARE
from prunelab.probe.servers.process import find_program
from prunelab.progress import SILENT, Progress
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.specs.choices import METHODS
from prunelab.structure.layers import parameter_count

KNOWN_TOKENIZERS = "llama.cpp's converter knows a tokenizer by its tokens, so this model must keep its vocabulary."
TEMPLATE_IS_WHOLE = "A template holds the model as it is. Drop --template, and the converter is run on the pruned one."
TOWER_CONFIGS = ("vision_config", "audio_config")


def _converter_rules(rules: ExportRules) -> ExportRules:
    return replace(
        rules, stock_only=layout.ONLY_STOCK, is_converted=True, fixed_structures={"vocabulary": KNOWN_TOKENIZERS}
    )


class GGUFExport(Export):
    def rules(self, config: Any) -> ExportRules:
        rules, text = replace(super().rules(config), narrow_heads=False), config.get_text_config()
        return family_rules(rules, text) if text.model_type in ARCHITECTURES else _converter_rules(rules)

    def rules_for(self, model: Model) -> ExportRules:
        rules = super().rules_for(model)
        if not model.template:
            return rules
        return replace(rules, stock_only=TEMPLATE_IS_WHOLE, fixed_structures=dict.fromkeys(METHODS, TEMPLATE_IS_WHOLE))

    def require_timing(self) -> None:
        find_program("llama-bench")

    def check(self, model: Model, planned: PlannedChanges, progress: Progress = SILENT) -> list[str]:
        assert isinstance(model, LanguageModel)
        notes = super().check(model, planned)
        model.require_token_head("GGUF")
        end_tokens(model)
        notes += fetch_licence(model.source)
        if layout.needs_template(model):
            _converter_rules(self.rules_for(model)).require(planned)
        else:
            notes += Architecture(model).check()
        if model.device.type != "meta":  # A model without weights cannot be converted.
            template = layout.template_of(model, progress)
            # A file that is larger than the memory would be read from the disk for every prediction.
            fits = 4 * parameter_count(model.module) < free_bytes(HOST)
            if template and fits and not _missing_runtime():
                progress.stage("Checking the unquantised file in llama.cpp")
                runtime.check_template(model, template.file.path, RuntimeSetup(progress=progress))
            notes += (template.notes() if template else []) + _notes_on_left_out(model, progress)
        if problem := _missing_runtime():
            notes.append(f"The file will not be checked or timed. {problem}")
        return notes

    def limits(self, model: Model, progress: Progress = SILENT) -> TensorLimits:
        assert isinstance(model, LanguageModel)
        if not (template := layout.template_of(model, progress)):
            return TensorLimits()
        fixed = [name for name, _ in model.module.named_parameters() if name not in template.sources]
        return TensorLimits(fixed, template.input_orders, template.fused, takes_tables=True)

    def write(self, model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
        assert isinstance(model, LanguageModel)
        writing.write_file(model, path)
        if not path.with_name(MODELFILE).exists():  # Of several files, the first has it.
            text = modelfile.modelfile(model.module, model.tokenizer, self.format.weight_files(path)[0].name)
            path.with_name(MODELFILE).write_text(text, encoding="utf-8")
        if isinstance(projector := _projector(model), Path):
            shutil.copyfile(projector, path.with_name(PROJECTOR))

    def verify(self, model: Model, path: Path, setup: RuntimeSetup) -> RuntimeCheck:
        assert isinstance(model, LanguageModel)
        first, *others = self.format.weight_files(path)
        notes = [f"The file is split in {1 + len(others)} parts, which llama.cpp opens as {first.name}."] * bool(others)
        if _missing_runtime():
            notes.append("llama.cpp was not found, so the file was not checked or timed.")
            return RuntimeCheck(runtime=None, notes=notes)
        setup.progress.stage("Checking the file in llama.cpp")
        check = runtime.compare_with_model(model, first, setup)
        return check.model_copy(update={"notes": notes + check.notes})

    def speeds(self, original: Callable[[], Model], model: Model, path: Path, setup: RuntimeSetup) -> list[Speed]:
        """Time the file beside the original model in F16."""
        if _missing_runtime():
            return []
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            try:
                self.require_timing()
                # The original is read from its checkpoint, and not loaded beside the model.
                dense = load_language_model(model.source, model.dtype, streams=True) if model.source else original()
                assert isinstance(dense, LanguageModel)
                dense.template = model.template
                _require_room(2 * parameter_count(dense.module), setup.device, path)
                writing.write_file(dense, original_file := Path(folder, "original.gguf"))
                files = (self.format.weight_files(file)[0] for file in (original_file, path))
                before, after = (partial(runtime.rates, file, setup.device) for file in files)
                return setup.compare(before, after, is_warm=True)
            except (InputError, RunError, OSError) as error:  # The original may be too large for the disk or the card.
                setup.progress.note(f"The GGUF file was not timed. {error}")
                return []

    def max_bytes(self, model: Model, schemes: Mapping[str, QuantScheme]) -> int:
        assert isinstance(model, LanguageModel)
        with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
            writer, tensors = writing.writer_for(model, Path(folder, self.format.file_name), _type_names(schemes))
            return writing.header_bytes(writer) + writing.tensor_bytes(tensors) + writing.ALIGNMENT * len(tensors)

    def spare_bytes(self, model: Model, schemes: Mapping[str, QuantScheme], preset: str) -> int:
        assert isinstance(model, LanguageModel)
        writer, tensors = writing.writer_for(model, None, _type_names(schemes))
        settings = {key: entry.value for key, entry in writer.kv_data[0].items()}
        return preset_bytes(preset, list(tensors), writer.arch, settings) - writing.tensor_bytes(tensors)


def _type_names(schemes: Mapping[str, QuantScheme]) -> dict[str, str]:
    return {name: scheme.name for name, scheme in schemes.items()}


def _require_room(size: int, device: torch.device, path: Path) -> None:
    """Refuse to time an original of so many bytes if it would be read from the disk for every token, or fill that."""
    rooms = {f"the memory of {device}": MAX_WEIGHT_SHARE * free_bytes(device), "the disk": free_disk(path)}
    for name, room in rooms.items():
        if size > room:
            raise RunError(f"The original takes {size / 1e9:.1f} GB in F16, and {name} has room for {room / 1e9:.1f}.")


def _missing_runtime() -> InputError | None:
    try:
        find_program("llama-server")
    except InputError as error:
        return error
    return None


def _projector(model: LanguageModel, progress: Progress = SILENT) -> Path | InputError | None:
    """Return the file of the model's towers for images or sound, or why there is none although it has them."""
    if not model.source or not any(getattr(model.module.config, name, None) for name in TOWER_CONFIGS):
        return None
    try:
        return layout.projector_of(model, progress)
    except InputError as error:
        return error


def _notes_on_left_out(model: LanguageModel, progress: Progress) -> list[str]:
    notes = []
    if isinstance(projector := _projector(model, progress), InputError):
        notes.append(f"The export has no projector for images or sound. {projector}")
    if isinstance(projector, Path):
        notes.append(f"For images or sound, give llama.cpp the file that ends in {PROJECTOR}, with --mmproj.")
    elif not layout.template_of(model):
        held = {name for tensor in own_tensors(Architecture(model)) for name in tensor.sources}
        in_blocks = tuple(f"{name}." for name in model.blocks)
        sizes = {name: parameter.numel() for name, parameter in model.module.named_parameters()}
        if left := [name for name in sizes if name not in held and not name.startswith(in_blocks)]:
            parts = " and ".join(dict.fromkeys(name.removeprefix("model.").partition(".")[0] for name in left))
            share = sum(sizes[name] for name in left) / parameter_count(model.module)
            notes.append(f"GGUF holds the text decoder alone, without {parts} ({share:.0%} of the parameters).")
    if (extra := len(model.tokenizer) - embedding_rows(model)) > 0:
        notes.append(f"The last {extra} of the tokenizer's tokens have no embedding, so the GGUF file leaves them out.")
    return notes
