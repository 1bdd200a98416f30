"""A job's settings in groups, and which of them would do nothing as the bench is set."""

from contextlib import suppress

from prunelab.errors import InputError
from prunelab.specs.idle import needs_of
from prunelab.specs.jobs import Job, ProbeSpec, PruneSpec, ShrinkSpec
from prunelab.specs.probing import AskingSettings, GateSettings, ServerSettings
from prunelab.specs.sugar import foreign_keys, recipes_of
from prunelab_tui.form import Form

OWN_GROUP = "Method"
# Each with the beginnings of its keys.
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
    return {name: own for name, own in groups.items() if own}


def without_effect(form: Form) -> dict[str, str]:
    """By key, what it would take for the setting to have an effect. Nothing is ruled out while the form has errors."""
    needs: dict[str, str] = {}
    with suppress(InputError):
        spec, rules = form.spec(), form.rules
        needs |= needs_of(spec)
        if rules and isinstance(spec, PruneSpec | ProbeSpec):
            recipes = recipes_of(spec, rules)
            needs |= needs_of(spec, recipes, rules)
            if isinstance(spec, PruneSpec):
                needs |= dict.fromkeys(foreign_keys(recipes[0], rules), "another structure or kind of model")
                needs |= {} if "gguf" in rules.formats else {"size": "a language model"}
        if rules and isinstance(spec, ShrinkSpec):
            needs |= needs_of(spec, rules=rules)
        if rules and rules.name != "image":
            needs["finetune"] = "an image model"
    if not form.values.get("pruned"):
        needs.pop("distil_epochs", None)  # which turns itself on
    return needs
