"""Why a mask costs what it does: the loss as a function of the channel gates, expanded around the original."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from prunelab.models.kinds.image import ImageModel
from prunelab.results.base import unpack
from prunelab.results.study import Eigenvectors, MaskDetail, SpectrumCell, TaylorTerms
from prunelab.steps.structured.scorers import gated
from prunelab.tasks.image import ImageTask
from prunelab.tasks.image_evaluator import LabelledImages

EIGENVALUES = 5
IMAGES = 128


class GateLoss:
    """Mean cross-entropy on some images, as a function of one gate for each channel. Use a float32 model."""

    def __init__(
        self, model: ImageModel, images: LabelledImages, batch_size: int, after_batch: Callable[[], None] = lambda: None
    ) -> None:
        self.model = model
        self.batches = images.batches(batch_size)
        self.count = len(images)
        self.widths = [group.width for group in model.groups]
        self.after_batch = after_batch
        self.size = sum(self.widths)

    def _tensor(self, vector: np.ndarray) -> Tensor:
        return torch.tensor(vector.ravel(), dtype=self.model.dtype, device=self.model.device)

    def _loss(self, gates: Tensor, batch: LabelledImages) -> Tensor:
        self.after_batch()
        layers = gates.split(self.widths)
        # The fused attention kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH), gated(self.model.groups, lambda index, _: layers[index][None]):
            logits = self.model.logits(batch.pixels)
        return functional.cross_entropy(logits, batch.labels.to(logits.device), reduction="sum") / self.count

    @torch.no_grad()
    def value(self, gates: np.ndarray) -> float:
        return sum(float(self._loss(self._tensor(gates), batch)) for batch in self.batches)

    @torch.enable_grad()
    def derivatives(self, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient, and the Hessian times `direction`, with every gate open."""
        gradient, product = np.zeros(self.size), np.zeros(self.size)
        for batch in self.batches:
            gates = self._tensor(np.ones(self.size)).requires_grad_()
            (first,) = torch.autograd.grad(self._loss(gates, batch), gates, create_graph=True)
            (second,) = torch.autograd.grad(first @ self._tensor(direction), gates)
            gradient += first.detach().cpu().numpy()
            product += second.cpu().numpy()
        return gradient, product

    def leading_eigenpairs(self, count: int = EIGENVALUES) -> tuple[np.ndarray, np.ndarray]:
        """Return the Hessian's eigenvalues of largest magnitude, and their eigenvectors as rows."""
        hessian = LinearOperator((self.size, self.size), matvec=lambda vector: self.derivatives(vector)[1], dtype=float)
        start = np.random.default_rng(0).normal(size=self.size)
        values, vectors = eigsh(hessian, k=min(count, self.size - 1), v0=start, tol=1e-2)
        order = np.argsort(-np.abs(values))
        return values[order], vectors.T[order]

    def expansion(self, mask: np.ndarray, eigenvalues: np.ndarray, eigenvectors: np.ndarray) -> TaylorTerms:
        """Return the true change in loss under a mask of all channels, beside its Taylor terms."""
        step = mask - 1.0
        gradient, product = self.derivatives(step)
        change = self.value(mask) - self.value(np.ones(self.size))
        first = float(gradient @ step)
        second = float(step @ product / 2)
        return TaylorTerms(
            loss_change=change,
            first_order=first,
            second_order=second,
            higher_orders=change - first - second,
            low_rank_second_order=float(eigenvalues @ (eigenvectors @ step) ** 2 / 2),
        )


class Expansions:
    """The mechanism's measurements on a study's model and calibration images."""

    def __init__(self, task: ImageTask) -> None:
        self.task, self.progress = task, task.workspace.progress
        self.images = task.calibration_images.batches(IMAGES)[0]

    @cached_property
    def model(self) -> ImageModel:
        """The model in float32. A run that reuses all its cells needs no copy."""
        model = self.task.model
        return model if model.dtype == torch.float32 else model.copy().ready(model.device, torch.float32)

    def _loss(self, batch_size: int) -> GateLoss:
        return GateLoss(self.model, self.images, max(1, batch_size // 2), self.progress.check_stop)

    def spectrum(self) -> SpectrumCell:
        self.progress.stage("Hessian eigenvalues")
        values, vectors = self.task.batch.run(lambda size: self._loss(size).leading_eigenpairs())
        return SpectrumCell(eigenvalues=values.tolist(), detail=Eigenvectors(vectors=vectors.tolist()))

    def terms(self, mask: MaskDetail, spectrum: SpectrumCell) -> TaylorTerms:
        self.progress.stage("Taylor terms")
        eigenpairs = np.array(spectrum.eigenvalues), np.array(spectrum.detail.vectors)
        return self.task.batch.run(lambda size: self._loss(size).expansion(unpack(mask.kept), *eigenpairs))
