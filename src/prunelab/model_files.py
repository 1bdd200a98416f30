"""Which files in a folder belong to the model. An export takes only these along, and `--overwrite` replaces them."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from prunelab.files import json_object_in, read_json, strings_in

CONFIGS = (
    *("config.json", "generation_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
# Every name under which a tokenizer of transformers stores itself, and those of tiktoken and Mistral.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes", "normalizer.json", "prophetnet.tokenizer"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("spm_char.model", "source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("entity_vocab.json", "emoji.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json"),
    *("*.tiktoken", "tiktoken.model", "tekken.json", "tokenizer.model.v[0-9]", "tokenizer.model.v[0-9]m[0-9]"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
SENTENCE_TRANSFORMERS_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_*_config.json")
MODULE_FILES = (*CONFIGS, *TOKENIZER_FILES, "sentence_*_config.json", "router_config.json", "model.safetensors")
BASE_CARD = "README.base.md"  # the source's own card, in an export
LICENCE = re.compile(
    r"(?:(?:MODEL|CODE|WEIGHTS)[-_])?(?:LICEN[CS]E|NOTICE|COPYING|(?:ACCEPTABLE_|PROHIBITED_)?USE_POLICY)"
    r"(?:[-_.](?:MODEL|CODE|WEIGHTS|DATA|AGREEMENT|MIT|APACHE|BSD|GPL|CC|LLAMA|GEMMA|QWEN|DEEPSEEK|THIRD)[-\w.]*?)?"
    r"(?:\.(?:txt|md|rst|pdf|html))?",
    re.IGNORECASE,
)
RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import|^\s*from\s+\.\s+import\s+(\w+)", re.MULTILINE)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Return whether a relative path matches one of the patterns, in which `*` never crosses a folder."""
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def is_licence(name: str) -> bool:
    return LICENCE.fullmatch(name) is not None


def is_standard_file(name: str) -> bool:
    """Return whether the name alone shows that a file belongs to a model."""
    return is_licence(name) or matches(name, (*CONFIGS, *TOKENIZER_FILES, *SENTENCE_TRANSFORMERS_FILES, BASE_CARD))


def model_side_files(folder: Path) -> list[str]:
    """Return the relative paths of the model's own files in a folder, other than its weights and its README."""
    names = {name for name in _files_in(folder) if is_standard_file(name)}
    for part in _part_folders(folder):
        names |= {f"{part}/{name}" for name in _files_in(folder / part) if matches(name, MODULE_FILES)}
    return sorted(names | _remote_code(folder))


def _files_in(folder: Path) -> list[str]:
    paths = (*folder.glob("[!.]*"), *folder.glob("additional_chat_templates/[!.]*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _modules(folder: Path) -> list[dict[str, Any]]:
    """Return the entries of sentence-transformers' modules.json."""
    with suppress(OSError, ValueError, TypeError):
        return [entry for entry in read_json(folder / "modules.json") if isinstance(entry, dict)]
    return []


def _part_folders(folder: Path) -> list[str]:
    """Return the subfolders that hold a sentence-transformers module, or a part of a processor."""
    modules = [entry.get("path") for entry in _modules(folder)]

    def is_of_processor(path: Path) -> bool:
        has_settings = (path / "tokenizer_config.json").exists() or (path / "preprocessor_config.json").exists()
        return has_settings and path.name.endswith(("_tokenizer", "_processor", "_feature_extractor"))

    return [path.name for path in folder.glob("[!.]*/") if path.name in modules or is_of_processor(path)]


def _remote_code(folder: Path) -> set[str]:
    """Return the Python files that the configs name, and those that these import from the same folder."""
    tables = [json_object_in(folder / name) for name in (*CONFIGS, "tokenizer_config.json")]
    references = [table.get(key) for table in tables for key in ("auto_map", "custom_pipelines")]
    references += [entry.get("type") for entry in _modules(folder)]
    waiting = [text.rpartition("--")[2].rpartition(".")[0] for text in strings_in(references)]
    files: set[str] = set()
    while waiting:
        module = waiting.pop()
        if module.isidentifier() and (name := f"{module}.py") not in files and (folder / name).is_file():
            files.add(name)
            code = (folder / name).read_text(encoding="utf-8", errors="replace")
            waiting += [first or second for first, second in RELATIVE_IMPORT.findall(code)]
    return files
