"""Method `auto` for image models: try the κ classes and reconstruction, and keep the simplest that wins."""

from collections.abc import Callable, Sequence

import numpy as np

from prunelab.checkpoints import Checkpoints
from prunelab.features import Fusion, Selection, top_indices
from prunelab.files import seed_from
from prunelab.optimizers import DungBeetles
from prunelab.results.prune import AutoChoice, TrialCell, TrialDetail
from prunelab.specs.choices import predicted_kappa
from prunelab.specs.steps import ChannelsSpec
from prunelab.stats import is_clear_lead
from prunelab.steps.structured.channels import ChosenChannels
from prunelab.study.problems import ChannelProblem
from prunelab.study.search import search_proxy
from prunelab.tasks.image import ImageTask

KAPPA_CLASSES = ("V1a", "V1b", "A5")
RECONSTRUCTIONS = ("reconstruct, uniform widths", "reconstruct, widths by gain", "reconstruct, searched widths")
WIDTH_REACH = 1.5  # A block's gains may be scaled by up to e to this power.
RunTrials = Callable[[Sequence[str], float], list[TrialCell]]  # It runs the named trials at one sparsity.


def trial_label(name: str, sparsity: float) -> str:
    return f"{name}  S={sparsity:g}"


class AutoSearch:
    def __init__(self, task: ImageTask, spec: ChannelsSpec, seed: int) -> None:
        self.task, self.spec, self.seed = task, spec, seed
        repair = spec.chosen_repair
        self.problem = ChannelProblem(task, repair, seed=seed, least_width=spec.least_width, round_to=spec.round_to)

    def choose(self, run_trials: RunTrials) -> tuple[ChosenChannels, AutoChoice]:
        """Return the step of the trial that won, and why it won."""
        spec = self.spec
        sparsity = spec.sparsity or 0.0
        names = [*KAPPA_CLASSES, *(RECONSTRUCTIONS[:1] if spec.widths == "uniform" else RECONSTRUCTIONS)]
        # The predicted class runs first, but the choice is still made from the simplest up.
        order = sorted(names, key=lambda name: name != KAPPA_CLASSES[predicted_kappa(sparsity)])
        trials = sorted(run_trials(order, sparsity), key=lambda trial: names.index(trial.trial))
        winner, *later = trials
        for trial in later:
            lead = np.array(trial.detail.probabilities) - winner.detail.probabilities
            if is_clear_lead(lead) and trial.proxy_accuracy >= winner.proxy_accuracy:
                winner = trial
        others = ", ".join(f"{trial.trial} {trial.proxy_accuracy:.1%}" for trial in trials if trial is not winner)
        reason = (
            f"Chose {winner.trial}, at {winner.proxy_accuracy:.1%} on the images that guide the search: "
            f"it is the simplest trial that no later one clearly beat ({others})."
        )
        step = ChosenChannels(**dict(spec), counts=winner.widths, kept=winner.detail.kept)
        return step, AutoChoice(chose=winner.trial, reason=reason, trials=list(trials))

    def trial(self, name: str, sparsity: float, checkpoints: Checkpoints) -> TrialCell:
        self.problem.progress.stage(f"Trying {name}")
        spec, pruner = self.spec, self.problem.pruner

        def search(lower: np.ndarray, upper: np.ndarray, select: Callable[[np.ndarray], Selection]) -> np.ndarray:
            label = trial_label(name, sparsity)
            beetles = DungBeetles(lower, upper, spec.population, spec.iterations, seed_from(label, self.seed))
            return search_proxy(self.problem, label, beetles, select, self.seed, checkpoints)[0]

        if name in KAPPA_CLASSES:
            signal = self.problem.scores("magnitude")
            fusion = Fusion(name, signal, sparsity, self.seed, widths=pruner.widths(sparsity))
            selection = fusion.select(search(fusion.lower, fusion.upper, fusion.select))
            cuts = pruner.repaired(selection, spec.chosen_repair, checkpoints=checkpoints)
            kept = [channels.tolist() for channels in selection]
        else:
            cuts = pruner.reconstructed(self._widths(name, sparsity, search), spec.chosen_repair, checkpoints)
            kept = None
        scored = self.problem.score(cuts, self.task.proxy(self.seed))
        return TrialCell(
            trial=name,
            sparsity=sparsity,
            widths=[len(cut.kept) for cut in cuts],
            proxy_accuracy=float(scored.correct.mean()),
            detail=TrialDetail(probabilities=np.exp(scored.log_likelihood).tolist(), kept=kept),
        )

    def _widths(self, name: str, sparsity: float, search: Callable[..., np.ndarray]) -> list[int]:
        pruner = self.problem.pruner
        if name == RECONSTRUCTIONS[0]:
            return pruner.widths(sparsity)
        gains = pruner.gains(sparsity)

        def select(log_scales: np.ndarray) -> Selection:
            scaled = [block * np.exp(log_scale) for block, log_scale in zip(gains, log_scales, strict=True)]
            return list(map(top_indices, gains, pruner.widths(sparsity, scaled)))

        reach = np.full(len(gains), WIDTH_REACH)
        log_scales = search(-reach, reach, select) if name == RECONSTRUCTIONS[2] else np.zeros(len(gains))
        return [len(kept) for kept in select(log_scales)]
