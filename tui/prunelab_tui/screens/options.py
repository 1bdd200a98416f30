"""A job's settings in groups, and which of them would do nothing as the bench is set."""

from contextlib import suppress

from prunelab.errors import InputError
from prunelab.specs.jobs import Job
from prunelab.specs.probing import AskingSettings, GateSettings, ServerSettings
from prunelab.specs.unused import needs_of
from prunelab_tui.form import Form

OWN_GROUP = "Method"
# A group takes the keys that begin with one of its entries.
GROUPS = {
    "Export": ("out", "export_format", "quantise", "onnx", "pad", "stock", "overwrite"),
    OWN_GROUP: (),
    "Data": (
        *("calibration", "window", "test_size", "proxy_size", "perplexity", "limit", "suite", "language"),
        *("encoding", "columns", "answer_key"),
    ),
    "Search": ("population", "iterations", "least_width", "racing", "seeds", "controls"),
    "Asking": (*AskingSettings.model_fields.keys() - {"batch_size"}, "demotion_rank"),
    "Limits for CI": tuple(GateSettings.model_fields),
    "Server": tuple(ServerSettings.model_fields),
    "Machine": (*(key for key in Job.model_fields if not key.startswith("slurm")), "batch_size"),
    "Slurm": ("slurm",),
    "Fine-tune first": ("finetune.",),
    "Wording": ("prompts.",),
}


def grouped(keys: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {name: [] for name in GROUPS}
    for key in keys:
        groups[next((name for name, starts in GROUPS.items() if key.startswith(starts)), OWN_GROUP)].append(key)
    groups["Export"].sort(key=lambda key: GROUPS["Export"].index(key))
    return {name: members for name, members in groups.items() if members}


def without_effect(form: Form) -> dict[str, str]:
    """Return what each setting would need to have an effect. Nothing is ruled out while the form has errors."""
    needs: dict[str, str] = {}
    with suppress(InputError):
        spec = form.spec()
        needs = needs_of(spec)  # These remain if the kind of model refuses the spec.
        needs = needs_of(spec, form.rules)
    if not form.values.get("pruned"):
        needs.pop("distil_epochs", None)  # Setting it is what turns distillation on.
    return needs
