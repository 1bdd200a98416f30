from itertools import islice

import pytest
import torch
from torch.nn import functional

from prunelab import InputError
from prunelab.calibration.batches import Calibration
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.evaluate import teacher
from prunelab.models.tokenizer.mapping import TokenMapping
from prunelab.progress import SILENT
from prunelab.specs.steps import DistilSpec, UnstructuredSpec
from prunelab.steps import distil
from prunelab.steps.distil import Distillation
from prunelab.steps.unstructured import UnstructuredStep
from prunelab.structure.matrices import find_matrices
from tests import tiny

CPU, TOKENS = torch.device("cpu"), tiny.tokens(10, 32)


def student(family="llama", checkpoints=NOT_KEPT):
    model = tiny.language_model(family)
    batches = teacher.batched(teacher.teacher_examples(model, Calibration(TOKENS), 2, CPU, SILENT), 2)
    step = UnstructuredStep(UnstructuredSpec(method="magnitude", sparsity=0.5), tiny.inputs(TOKENS))
    step.apply(model, names := step.check(model, set()).tensors)
    weights = [each for name, each in model.module.named_parameters() if name in names]
    return Distillation(model, weights, batches[:4], batches[:1], checkpoints)


def test_the_loss_is_torchs_divergence_when_every_token_is_kept():
    dense, pruned = torch.randn(2, 3, 5, teacher.LIKELIEST + 1, generator=torch.Generator().manual_seed(0))
    weights = torch.arange(15.0).view(3, 5)
    each = functional.kl_div(pruned.log_softmax(-1), dense.softmax(-1), reduction="none").sum(-1)
    loss = teacher.weighted_kl(pruned, teacher.top_k_targets(dense) | {"weights": weights})
    torch.testing.assert_close(loss, (each * weights).sum() / weights.sum())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_it_nears_the_original_and_keeps_each_zero(family):
    work = student(family)
    coverage = find_matrices(work.model.module)
    zeros = [matrix.weight == 0 for matrix in coverage.matrices]
    before = teacher.distillation_loss(work.model, work.training[1])
    list(work.run(3, 1e-3, 0))
    assert teacher.distillation_loss(work.model, work.training[1]) < before
    assert all(torch.equal(matrix.weight == 0, old) for matrix, old in zip(coverage.matrices, zeros, strict=True))


def test_it_resumes_at_its_epoch_to_the_same_weights(tmp_path):
    whole, cut, resumed = student(), *(student(checkpoints=Checkpoints(tmp_path)) for _ in range(2))
    list(whole.run(3, 1e-3, 0))
    list(islice(cut.run(3, 1e-3, 0), 6))
    assert [step for step, _, _ in resumed.run(3, 1e-3, 0)] == list(range(5, 13))
    torch.testing.assert_close(resumed.model.module.state_dict(), whole.model.module.state_dict(), rtol=0, atol=0)
    assert resumed.losses == whole.losses


def test_training_that_only_harms_stops_early_and_is_undone():
    work = student()
    start = {name: each.clone() for name, each in work.model.module.state_dict().items()}
    for batch in work.training[1:]:  # a teacher that says otherwise than on the development split
        batch.targets["likeliest"] = (batch.targets["likeliest"] + 1) % tiny.VOCABULARY
    work.training = work.training[1:]
    steps = list(work.run(30, 0.05, 0))
    assert (work.best_epoch, len(steps) < 15 * 3) == (0, True)
    torch.testing.assert_close(work.model.module.state_dict(), start, rtol=0, atol=0)


def test_the_development_split_is_what_no_earlier_step_was_fitted_on():
    model = tiny.language_model()
    step = distil.DistilStep(
        DistilSpec(), tiny.inputs(TOKENS, earlier_calibrations=lambda: [Calibration(TOKENS[[0, 1, 2, 3, 5, 6, 7, 8]])])
    )
    step.prepare(model)
    assert step.unseen == [4, 9]


def test_a_student_without_a_token_is_taught_its_pieces():
    spelling = TokenMapping.of([[0], [1], [2], [1, 2]], torch.arange(3), 9)  # token 3 is now 1 and then 2
    targets = {
        "likeliest": torch.tensor([[3, 1], [0, 2]]),
        "probabilities": torch.tensor([[0.6, 0.3], [0.5, 0.25]]),
        "weights": torch.tensor([16.0, 1.0]),
    }
    got = teacher.retokenised_example(teacher.TeacherExample(torch.tensor([0, 3]), targets), spelling)
    wanted = torch.zeros(3, 3).scatter_add(1, got.targets["likeliest"], got.targets["probabilities"])
    assert (got.inputs.tolist(), got.targets["weights"].tolist()) == ([0, 1, 2], [16, 16, 1])
    torch.testing.assert_close(wanted, torch.tensor([[0, 0.9, 0], [0, 0, 1], [0.5, 0, 0.25]]))


def test_training_only_what_changed_is_refused_if_nothing_did():
    model = tiny.image_model()  # as after step tokens, which changes no tensor
    step = distil.DistilStep(DistilSpec(trains="changed"), tiny.inputs(tiny.pixels(model)))
    with pytest.raises(InputError, match='Set trains = "blocks"'):
        step.check(model, set())


def test_a_model_too_large_to_train_gets_the_remedy():
    with pytest.raises(InputError, match="--distil-epochs 0"):
        distil.check_room(0, 2**50, CPU)
