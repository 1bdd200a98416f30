"""The last step of `prune`: the model, its record and its card, in the user's folder."""

from pathlib import Path

from prunelab.files import Json
from prunelab.jobs.context import Context, package_versions
from prunelab.models import export
from prunelab.models.devices import HOST
from prunelab.models.image import ImageModel
from prunelab.models.saving import Model, save_onnx, save_pruned
from prunelab.specs.jobs import PruneSpec
from prunelab.specs.load import to_toml

ZEROS_SAVE_NOTHING = (
    "Zeros alone save neither bytes nor time: the matrices keep their size, and dense kernels multiply them."
)


def export_model(context: Context, spec: PruneSpec, model: Model, earlier: Json, record: Json, summary: str) -> Json:
    """`earlier` is the dense model's own record; what it says of seen data stays true of the pruned one."""
    assert spec.out is not None
    context.progress("Exporting")
    model.module.to(HOST)
    resized = record["structure"] == "channels" or bool(earlier.get("needs_load_pruned"))
    seen = earlier.get("calibration_passages", []) + record.get("calibration_passages", [])
    record = record | {"run": context.run.id, "method": spec.method, "versions": package_versions()}
    record |= {"training": earlier.get("training", {}), "calibration_passages": seen}
    with export.exporting(Path(spec.out), context.run.id, overwrite=spec.overwrite) as draft:
        record = save_pruned(model, draft, record, resized=resized, pad=spec.pad, trust=spec.trust_remote_code)
        if spec.onnx and isinstance(model, ImageModel):
            save_onnx(model, draft / "model.onnx")
        library = "timm" if isinstance(model, ImageModel) and model.processor is None else "transformers"
        loading = _loading_advice(record, library)
        export.write_card(draft, spec.model, summary, to_toml(spec, complete=False), loading)
        size = export.folder_bytes(draft)
    return {"out": spec.out, "export": {"bytes": size, "stock": not record["needs_load_pruned"], "loading": loading}}


def _loading_advice(record: Json, library: str) -> str:
    if not record["needs_load_pruned"]:
        return f"It opens with stock {library}, and with `prunelab.load_pruned(path)`."
    return (
        f"It opens with `prunelab.load_pruned(path)`. The {library} config cannot express these widths: a config has "
        "one width for all blocks, if any, and Dinov2's must be a whole multiple of the hidden size. For stock "
        "loading use --widths uniform, and --pad to add zeros up to the next width that it can express "
        f"({max(record['stock_widths'])} for this export)."
    )
