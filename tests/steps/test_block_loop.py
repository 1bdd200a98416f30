from dataclasses import dataclass

import pytest
import torch

from prunelab.calibration.block_loop import BlockEditor, each_block, edit_blocks, notes_of, outputs_by_block
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.errors import RunError
from prunelab.hardware.devices import AdaptiveBatch
from tests import tiny

TOKENS = tiny.tokens(6, 12)


@dataclass
class Scaler(BlockEditor):
    factor: float
    edited: list

    def edit(self):
        self.block.advance_original()
        self.edited.append(self.block.index)
        self.notes.append("Scaled.")
        self.block.module.mlp.down_proj.weight.mul_(self.factor)

    def tensors(self):
        return {"weight": self.block.module.mlp.down_proj.weight}

    def restore(self, tensors):
        self.block.module.mlp.down_proj.weight.copy_(tensors["weight"])


def decoder():
    return tiny.language_model(num_hidden_layers=3)


def pass_over(model):
    return tiny.inputs(TOKENS).pass_over(model, TOKENS.split(4))


def scale(model, reads="both", checkpoints=NOT_KEPT, factor=0.5, **options):
    edited = []
    reports = edit_blocks(
        pass_over(model),
        lambda block: Scaler(block, factor, edited),
        checkpoints,
        checkpoint_name="block-{}",
        stage="Scaling",
        reads=reads,
        **options,
    )
    return reports, edited


def block_outputs(model):
    """For the first batch, from the model's own forward pass."""
    outputs = []
    for block in model.blocks.values():
        block.register_forward_hook(lambda block, args, output: outputs.append(output))
    model.logits(TOKENS[:4])
    return outputs


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("reads", ["both", "original"])
def test_each_error_is_that_of_whole_forward_passes(reads):
    reports, _ = scale(model := decoder(), reads)
    expected = list(map(relative_error, block_outputs(model), block_outputs(decoder())))
    assert [report.error for report in reports] == pytest.approx(expected, rel=1e-4)
    assert min(expected) > 0


@pytest.mark.parametrize("reads", ["edited", "original", "both"])
def test_only_the_blocks_without_a_checkpoint_are_edited_again(tmp_path, reads):
    whole, resumed = decoder(), decoder()
    reports, _ = scale(whole, reads, Checkpoints(tmp_path))
    (tmp_path / "block-2.safetensors").unlink()
    assert scale(resumed, reads, Checkpoints(tmp_path)) == (reports, [2])
    assert notes_of(reports) == ["Scaled."]
    torch.testing.assert_close(resumed.module.state_dict(), whole.module.state_dict(), rtol=0, atol=0)


def test_only_the_original_passes_through_a_removed_block():
    model = decoder()
    blocks = list(model.blocks.values())
    reports, edited = scale(model, factor=1.0, removed={blocks[1]})
    original = block_outputs(decoder())
    assert edited == [0, 2]
    assert reports[0].error == pytest.approx(relative_error(original[0], original[1]), rel=1e-4)


def test_an_output_that_is_not_finite_stops_the_run_before_it_is_saved(tmp_path):
    with pytest.raises(RunError, match="block 0 is not finite"):
        scale(decoder(), checkpoints=Checkpoints(tmp_path), factor=torch.inf)
    assert not list(tmp_path.iterdir())


def test_a_pass_that_only_reads_advances_by_itself():
    model = decoder()
    seen = [block.stream.output(0) for block in each_block(pass_over(model))]
    torch.testing.assert_close(torch.cat(list(outputs_by_block(pass_over(model)))), model.logits(TOKENS))
    torch.testing.assert_close(seen, block_outputs(model))


def test_a_passing_change_is_undone_when_memory_runs_out_and_the_batch_stays_halved():
    model, batch, undone = decoder(), AdaptiveBatch(8, lambda text: None, ""), []

    def work(size):
        for block in each_block(pass_over(model)):
            block.until_advanced.callback(undone.append, (size, block.index))
            if size > 4:
                raise MemoryError

    batch.run(work)
    assert (undone, batch.size) == ([(8, 0), (4, 0), (4, 1), (4, 2)], 4)
