"""The table of export formats and their quantisation types.

It is plain data, so that specs and the front ends can read it without torch. What depends on a model's config is in
`Export.rules`, and the code that writes each format is in `prunelab.exports`.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from prunelab.files import MODELFILE, PROJECTOR, Json

SUPER_BLOCK = 256  # weights that share one scale in GGUF's K types
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12)  # twice the values of a 4-bit float


@dataclass(frozen=True)
class Codebook:
    """Neighbouring weights take their magnitudes from one code of a fixed list, and each has a sign of its own."""

    length: int  # of a code
    factor_unit: float  # A step is this times an odd factor, times the super-block's scale.
    has_even_signs: bool = False  # whether each eight weights must have an even number of minus signs
    loader: str = "prunelab.exports.gguf.packing:codes_of"  # "module:function" that gives a type's codes


@dataclass(frozen=True)
class SmallFloat:
    """A floating-point type of 8 bits or fewer."""

    mantissa_bits: int
    smallest_normal: float
    largest: float


E4M3, E2M1 = SmallFloat(3, 2.0**-6, 448), SmallFloat(1, 1, 6)


@dataclass(frozen=True)
class QuantScheme:
    """A quantisation type. A weight is its group's step times a level, less the group's minimum if it has one."""

    name: str
    low: int
    high: int
    group: int | None  # weights of a row that share a step; None for the whole row
    bits: float  # a weight; with signed steps, as in GGUF, this includes its share of the steps
    levels: tuple[int, ...] = ()  # if not all the integers from `low` to `high`
    factors: tuple[int, int] | None = None  # K types: a step is an integer in this range times its super-block's scale
    codebook: Codebook | None = None
    has_fp8_levels: bool = False  # whether a level is an E4M3 float
    has_fp8_steps: bool = False  # whether a step is an E4M3 float times one scale for the whole matrix
    has_minimum: bool = False
    has_power_of_two_steps: bool = False
    has_signed_steps: bool = True
    scale_dtype: str | None = "float16"  # None for the dtype of the export
    smaller_groups: tuple[int, ...] = ()  # that the runtime also takes, where the rows do not suit `group`
    fallback: str | None = None  # the type for a tensor whose rows do not suit this one
    input_type: Literal["uint8", "fp8", "fp4"] | None = None  # what the runtime rounds each layer's inputs to
    refits: bool = True  # whether the least-squares refit is on by default, under 8 bits
    is_quick: bool = False  # whether rounding tries only a few steps for each group

    @property
    def multiple(self) -> int:
        """The number that a row's length must be a multiple of."""
        return SUPER_BLOCK if self.factors else self.group or 1

    @property
    def holds_zero(self) -> bool:
        return 0 in (self.levels or [0]) and not self.has_minimum and not self.codebook

    @property
    def can_rescale_rows(self) -> bool:
        """Whether a row can still be multiplied by any factor once it is rounded."""
        return not (self.has_power_of_two_steps or self.has_fp8_steps)

    @property
    def file_bits(self) -> float:
        """The bits of a weight in a file, with its share of its group's step."""
        if self.has_signed_steps or not self.group:
            return self.bits
        return self.bits + (8 if self.has_fp8_steps else 16) / self.group


@dataclass(frozen=True)
class Format:
    name: str
    implementation: str  # "module:class" of its `Export`, which is imported on demand
    runtime: str
    loading: str = ""  # how to open it, for its model card; by default as the source's library or `load_pruned` does
    tasks: tuple[str, ...] | None = None  # the kinds of model that it takes; None for all
    extra: str = ""  # the pip extra that it needs
    modules: tuple[str, ...] = ()  # which that installs
    dtype: str | None = None  # if it is exported from only one
    # What is timed for its speed: the model in torch, the file in its runtime, or nothing that prunelab can run.
    timing: Literal["model", "file"] | None = "file"

    ending: str = ""  # if it is a single file; otherwise it is a folder of safetensors files
    signature: bytes = b""  # the first bytes of such a file
    data_ending: str = ""  # added to the file's name for a second file of weights, if it may have one
    takes_template: bool = False  # whether an unquantised file of the model can give the layout
    splits: bool = False  # whether a large one is written in numbered parts
    side_files: tuple[str, ...] = ()  # of its own, beside the file
    is_served: bool = False  # whether `probe` can start a server for such a file

    schemes: tuple[QuantScheme, ...] = ()
    float_type: str | None = None  # the type that stands for "not quantised", if the format names one
    bfloat_type: str | None = None  # the same in bfloat16
    # The runtime's own names for mixtures of types. Each stands for a size here, even if a scheme has that name too.
    presets: tuple[str, ...] = ()
    codebook_presets: tuple[str, ...] = ()  # those that may use codebooks, which a CPU is slower to decode
    needs_quantising: bool = False
    search_types: tuple[str, ...] = ()  # those that a search tries and that messages suggest, finest first
    head_types: tuple[str, ...] = ()  # for a language model's head under a coarse type; the first that suits it
    mixes_types: bool = False  # whether each tensor may have a type of its own, to fill a size
    width_multiple: int = 1  # of the widths that its types or its runtime's fast kernels want
    never_quantised: tuple[str, ...] = ()  # patterns of the layers that its runtime needs in floats
    # What is quantised: the blocks' matrices, also the embedding and the head, or each layer that a forward pass calls.
    quantises: Literal["blocks", "blocks and embeddings", "called layers"] = "blocks"

    @property
    def types(self) -> list[str]:
        names = (self.float_type, self.bfloat_type, *(scheme.name for scheme in self.schemes), *self.presets)
        return list(dict.fromkeys(filter(None, names)))

    @property
    def mixed_schemes(self) -> list[QuantScheme]:
        """Those that a size is divided among. A step that is a power of two loses too much to be worth its bytes."""
        return [scheme for scheme in self.schemes if not scheme.has_power_of_two_steps]

    @property
    def file_name(self) -> str:
        """The name of its file in a folder. It is empty if the format is itself a folder."""
        return f"model{self.ending}" if self.ending else ""

    @property
    def always_quantises(self) -> bool:
        """Whether every recipe for it ends in a `quantise` step, if only to its float type."""
        return self.needs_quantising or self.float_type is not None

    @property
    def bits_range(self) -> tuple[float, float]:
        bits = [scheme.bits for scheme in self.schemes]
        return min(bits), max(bits)

    def row_multiple(self, type_name: str | None) -> int:
        """Return the least that a row's length must be a multiple of under this type, or under mixed types for None."""
        if type_name is None or type_name in self.presets:
            return min(scheme.multiple for scheme in self.schemes)
        if not (scheme := scheme_of(type_name)):
            return 1
        return self.row_multiple(scheme.fallback) if scheme.fallback else min((scheme.multiple, *scheme.smaller_groups))

    def odd_rows(self, type_name: str | None, owner: str, width: int) -> str:
        """Return the refusal for a layer or a model whose rows this type cannot hold."""
        what = type_name or f"Each quantised type of {self.name.upper()}"
        remedy = f" Use --quantise {self.types[0]}." if self.row_multiple(self.types[0]) == 1 else ""
        multiple = self.row_multiple(type_name)
        return f"{what} needs rows of a multiple of {multiple} weights, and those of {owner} have {width}.{remedy}"

    def holds_weights(self, file_name: str, name: str) -> bool:
        """Return whether a file called `name` would hold weights of the single-file export `file_name`."""
        part = re.escape(Path(file_name).stem) + r"-\d{5}-of-\d{5}" + re.escape(self.ending)
        return name in (file_name, file_name + self.data_ending) or bool(self.splits and re.fullmatch(part, name))

    def weight_files(self, path: Path) -> list[Path]:
        """Return the files that hold the weights of the single-file export at `path`. The first is the one to open."""
        return sorted(file for file in path.parent.iterdir() if self.holds_weights(path.name, file.name))

    def file_names(self, file_name: str, types: Sequence[str]) -> list[str]:
        """Return the name of each type's file. Those of several types have the type in them."""
        path = Path(file_name)
        return [f"{path.stem}-{name}{path.suffix}" for name in types] if len(types) > 1 else [file_name]

    def candidates(self, *, for_speed: bool, fewest_bits: float = 0) -> list[tuple[Json, float]]:
        """Return the settings of `quantise` that a search tries, finest first, each with the bits of a weight."""
        schemes = {scheme.name: scheme for scheme in self.schemes}
        whole = [({"type": name}, schemes[name].file_bits) for name in self.search_types or schemes]
        # Speed follows a type's kernel rather than its bits, so only whole types can be timed and ranked.
        if for_speed or not self.mixes_types:
            return whole
        fewest, most = math.ceil(10 * max(fewest_bits, self.bits_range[0])), round(10 * self.bits_range[1])
        mixed = [tenths / 10 for tenths in reversed(range(fewest, most))]
        return whole[:1] + [({"bits": bits}, bits) for bits in mixed]


_positive_steps = partial(QuantScheme, has_signed_steps=False)
_with_minimum = partial(QuantScheme, has_minimum=True)
_with_codes = partial(QuantScheme, factors=(1, 31), fallback="IQ4_NL")
_nvfp4 = partial(_positive_steps, levels=FP4_LEVELS, has_fp8_steps=True, scale_dtype="float32")
SCALAR_PRESETS = (
    *("Q5_1", "Q5_K_M", "Q5_K", "Q5_K_S", "Q4_1", "Q4_K_M", "Q4_K_S"),
    *("Q3_K_L", "Q3_K_M", "Q3_K", "Q3_K_S", "Q2_K", "Q2_K_S"),
)
CODEBOOK_PRESETS = ("IQ4_XS", "IQ3_M", "IQ3_S", "IQ3_XS", "IQ3_XXS", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS")
FORMATS = {
    entry.name: entry
    for entry in (
        Format("safetensors", "prunelab.exports.safetensors:SafetensorsExport", "torch", timing="model"),
        Format(
            "gguf",
            "prunelab.exports.gguf:GGUFExport",
            "llama.cpp",
            "It opens with `llama-server -m FILE`, and with Ollama through its Modelfile.",
            tasks=("language",),
            extra="gguf",
            modules=("gguf",),
            ending=".gguf",
            signature=b"GGUF",
            takes_template=True,
            splits=True,
            side_files=(MODELFILE, PROJECTOR),
            is_served=True,
            schemes=(
                QuantScheme("Q8_0", -127, 127, 32, 8.5),
                QuantScheme("Q6_K", -32, 31, 16, 6.5625, factors=(-128, 127), fallback="Q8_0"),
                _with_minimum("Q5_1", 0, 31, 32, 6),
                _with_minimum("Q5_K", 0, 31, 32, 5.5, factors=(0, 63), fallback="Q5_0"),
                QuantScheme("Q5_0", -16, 15, 32, 5.5),
                _with_minimum("Q4_1", 0, 15, 32, 5),
                _with_minimum("Q4_K", 0, 15, 32, 4.5, factors=(0, 63), fallback="IQ4_NL"),
                QuantScheme("IQ4_NL", -127, 113, 32, 4.5, levels=IQ4_LEVELS),
                QuantScheme("Q4_0", -8, 7, 32, 4.5),
                QuantScheme("IQ4_XS", -127, 113, 32, 4.25, levels=IQ4_LEVELS, factors=(-32, 31), fallback="IQ4_NL"),
                QuantScheme(
                    "MXFP4", -12, 12, 32, 4.25, levels=FP4_LEVELS, has_power_of_two_steps=True, scale_dtype="bfloat16"
                ),
                QuantScheme("Q3_K", -4, 3, 16, 3.4375, factors=(-32, 31), fallback="IQ4_NL"),
                _with_codes("IQ3_S", -15, 15, 32, 3.4375, codebook=Codebook(4, 1)),
                _with_codes("IQ3_XXS", -62, 62, 32, 3.0625, codebook=Codebook(4, 1 / 4, has_even_signs=True)),
                _with_minimum("Q2_K", 0, 3, 16, 2.625, factors=(0, 15), fallback="IQ4_NL"),
                _with_codes("IQ2_S", -43, 43, 16, 2.5625, codebook=Codebook(8, 1 / 8)),
                _with_codes("IQ2_XS", -43, 43, 16, 2.3125, codebook=Codebook(8, 1 / 8, has_even_signs=True)),
                _with_codes("IQ2_XXS", -43, 43, 32, 2.0625, codebook=Codebook(8, 1 / 8, has_even_signs=True)),
            ),
            float_type="F16",
            bfloat_type="BF16",
            presets=(*SCALAR_PRESETS, *CODEBOOK_PRESETS),
            codebook_presets=CODEBOOK_PRESETS,
            search_types=("Q8_0", "Q4_0"),
            head_types=("Q6_K", "Q8_0"),  # Rounding costs more there, so llama-quantize does the same.
            mixes_types=True,
            width_multiple=32,
            quantises="blocks and embeddings",
        ),
        Format(
            "compressed-tensors",
            "prunelab.exports.compressed_tensors:CompressedTensorsExport",
            "vLLM",
            tasks=("language",),
            extra="vllm",
            modules=("compressed_tensors",),
            timing=None,  # transformers unpacks the weights, so its speed says nothing of vLLM's.
            schemes=(
                _positive_steps("W8A16", -127, 127, None, 8, scale_dtype=None),
                _positive_steps("W4A16", -8, 7, 128, 4, scale_dtype=None, smaller_groups=(64, 32), refits=False),
                _positive_steps("FP8", -448, 448, None, 8, has_fp8_levels=True, scale_dtype=None, input_type="fp8"),
                # Most of its loss is in the activations, so a refit is not worth twice the time.
                _nvfp4("NVFP4", -12, 12, 16, 4, input_type="fp4", refits=False),
                _nvfp4("NVFP4A16", -12, 12, 16, 4),
            ),
            needs_quantising=True,
            search_types=("W8A16", "W4A16"),
            width_multiple=128,
            # The gates of linear attention and the indexer of sparse attention are too narrow for the kernels.
            never_quantised=("in_proj_a", "in_proj_b", "in_proj_ba", "indexer"),
        ),
        Format(
            "onnx",
            "prunelab.exports.onnx:OnnxExport",
            "onnxruntime",
            "It opens with `onnxruntime.InferenceSession(FILE)`.",
            tasks=("image", "backbone", "classifier", "embedder"),
            extra="onnx",
            modules=("onnx", "onnxscript", "onnxruntime"),
            dtype="float32",
            ending=".onnx",
            signature=b"\x08",  # ONNX opens with the number of its version.
            data_ending=".data",  # past 2 GB
            # Without VNNI, onnxruntime adds two products in 16 bits. Wider levels would overflow there.
            schemes=(_positive_steps("int8", -64, 64, None, 8, scale_dtype="float32", input_type="uint8"),),
            quantises="called layers",
        ),
    )
}
DEFAULT_FORMAT = "safetensors"  # the source's own
BESIDE_DEFAULT = "onnx"  # what the flag --onnx adds to an export in the default format


def type_names() -> list[str]:
    """Return the names of the quantisation types of all formats."""
    return [name for entry in FORMATS.values() for name in entry.types]


def scheme_of(type_name: str | None) -> QuantScheme | None:
    """Return a type's scheme, or None for a float type or for no type."""
    return next((scheme for entry in FORMATS.values() for scheme in entry.schemes if scheme.name == type_name), None)


def format_of_type(type_name: str | None) -> Format:
    """Return the format that has this type. No type stands for a type for each tensor, which one format allows."""
    return next(entry for entry in FORMATS.values() if (type_name in entry.types if type_name else entry.mixes_types))


def formats_for(task: str) -> list[Format]:
    """Return the formats that take this kind of model, besides the default."""
    others = [entry for entry in FORMATS.values() if entry.name != DEFAULT_FORMAT]
    return [entry for entry in others if entry.tasks is None or task in entry.tasks]


def single_files() -> dict[str, Format]:
    """Return the formats that are a single file, by their endings."""
    return {entry.ending: entry for entry in FORMATS.values() if entry.ending}


def single_file_format(out: str | None) -> str | None:
    """Return the format that a path's ending names. A folder that exists is one whatever its name."""
    entry = single_files().get(Path(out).suffix.casefold()) if out and not Path(out).is_dir() else None
    return entry.name if entry else None


def served_endings() -> tuple[str, ...]:
    return tuple(ending for ending, entry in single_files().items() if entry.is_served)


def either(names: Iterable[str]) -> str:
    """Return names for a help text or a message, as in "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def types_help() -> str:
    return "; ".join(f"{either(entry.types)} for {entry.name}" for entry in FORMATS.values() if entry.types) + "."
