"""A tensor on disk must behave as the same tensor in memory does."""

import gc
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from prunelab.hardware import disk_tensors, host_memory
from prunelab.hardware.disk_tensors import DiskTensor, loaded
from prunelab.hardware.tensor_files import DTYPES, ScratchFile, write_safetensors
from prunelab.models.kinds.language import load_language_model
from prunelab.models.placement import moved_to
from prunelab.models.source import locate
from tests import tiny

VIEWS = [
    lambda tensor: tensor.transpose(0, -1),
    lambda tensor: tensor[1:],
    lambda tensor: tensor[..., ::2],
    lambda tensor: tensor[None],
    lambda tensor: tensor[-1] if tensor.dim() > 1 and len(tensor) else tensor,
    lambda tensor: tensor.chunk(2, -1)[-1],
    lambda tensor: tensor.detach(),
]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(disk_tensors, "PART_BYTES", 100)


@given(st.lists(st.lists(st.sampled_from(VIEWS), max_size=4), min_size=1, max_size=4), st.booleans())
def test_views_read_and_write_the_values_that_they_would_in_memory(chains, writable):
    plain = torch.arange(5 * 4 * 6.0).view(5, 4, 6)
    on_disk = ScratchFile(torch.bfloat16).keep(plain, writable=writable)
    for chain in chains:
        ours, theirs = on_disk, plain
        for view in chain:
            ours, theirs = view(ours), view(theirs)
        assert isinstance(ours, DiskTensor)
        assert torch.equal(ours + 0, theirs)
        for tensor in (ours, theirs):
            tensor.mul_(1.001)  # which bfloat16 cannot hold
        assert torch.equal(loaded(on_disk), plain)


def test_a_change_never_reaches_the_checkpoint():
    save_file({"weight": torch.ones(3, 4)}, "model.safetensors")
    before = Path("model.safetensors").read_bytes()
    weight = ScratchFile().tensors_in(Path("model.safetensors"))["weight"]
    weight[1].zero_()
    loaded(weight).fill_(7)
    assert (float(weight.sum()), Path("model.safetensors").read_bytes()) == (8, before)


def test_the_room_of_a_freed_tensor_is_used_again_and_that_of_a_live_one_is_not():
    scratch = ScratchFile()
    kept = scratch.keep(torch.ones(2000))[:10]
    for value in range(20):
        assert float(scratch.keep(torch.full((2000,), float(value)))[5]) == value
        gc.collect(0)
    assert float(kept.sum()) == 10
    assert scratch._end <= 3 * 8192


def test_a_backward_pass_keeps_no_weight_and_gives_the_gradients():
    plain, x = torch.randn(8, 6).requires_grad_(), torch.randn(3, 6).requires_grad_()
    on_disk = torch.nn.Parameter(ScratchFile().keep(plain.detach()))
    ours, theirs = (torch.nn.functional.linear(x, weight) for weight in (on_disk, plain))
    assert isinstance(ours.grad_fn._saved_mat2, DiskTensor)
    gradients = [torch.autograd.grad(y.square().sum(), [x, w]) for y, w in ((ours, on_disk), (theirs, plain))]
    torch.testing.assert_close(*gradients)


def test_it_refuses_to_be_cast_in_place():
    layer = torch.nn.Linear(4, 4)
    layer.weight = torch.nn.Parameter(ScratchFile().keep(layer.weight.detach()))
    with pytest.raises(RuntimeError, match="cannot be moved or cast in place"):
        layer.half()


def test_the_written_file_is_the_librarys_own():
    generator = torch.Generator().manual_seed(0)
    tensors = {f"é{name}": torch.randint(2, (9, 7), generator=generator).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3), "z": torch.ones(40, 3)}
    write_safetensors(tensors | {"z": ScratchFile().keep(tensors["z"].T).T}, path := Path("ours"), {"format": "pt"})
    assert path.read_bytes() == save(tensors, {"format": "pt"})
    write_safetensors(ScratchFile().tensors_in(path), again := Path("again"), {"format": "pt"})
    assert again.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "granitemoe", "mixtral", "gpt_oss"])
def test_a_streamed_model_is_the_one_that_transformers_loads(family):
    experts = {} if family in tiny.FAMILIES else {"num_local_experts": 4, "num_experts_per_tok": 2}
    saved = tiny.language_model(family, **experts)
    saved.module.to(torch.bfloat16).generation_config.eos_token_id = [2, 5]
    saved.save(Path("model"))
    streamed, resident = (load_language_model(locate("model"), torch.float32, streams=each) for each in (True, False))
    assert streamed.scratch._end == 0  # Casting and fusing wrote nothing.
    theirs = dict(resident.module.named_parameters())
    for name, weight in streamed.module.named_parameters():
        assert isinstance(weight, DiskTensor) == (weight.dim() > 1)
        assert torch.equal(weight, theirs.pop(name))
    assert (theirs, streamed.module.generation_config.eos_token_id) == ({}, [2, 5])
    assert streamed.module.config.to_dict() == resident.module.config.to_dict()
    torch.testing.assert_close(streamed.logits(tiny.tokens()), resident.logits(tiny.tokens()))


def test_only_the_weights_of_a_block_that_changed_are_written(llama):
    model = load_language_model(locate(llama), torch.float32, streams=True)
    block = next(iter(model.blocks.values()))
    with moved_to(block, torch.device("cpu")):
        assert not any(isinstance(weight, DiskTensor) for weight in block.parameters())
        block.mlp.up_proj.weight.detach()[3].zero_()
    assert isinstance(block.mlp.up_proj.weight, DiskTensor)
    assert int(block.mlp.up_proj.weight.count_nonzero()) == 63 * 32
    assert model.scratch._end == 64 * 32 * 4


def test_reading_weights_trims_a_heap_that_keeps_growing_and_no_other(tmp_path, monkeypatch):
    weight, sizes, trimmed_at = ScratchFile(folder=tmp_path).keep(torch.ones(4, 4)), [0], []

    def trim():
        trimmed_at.append(sizes[-1])
        sizes.append(0)

    monkeypatch.setattr(host_memory, "_lowest_since_trim", 0)
    monkeypatch.setattr(host_memory, "_private_bytes", lambda: sizes[-1] * host_memory.MAX_HEAP_GROWTH // 4)
    monkeypatch.setattr(host_memory, "trim_heap", trim)
    for growth in [3, -3] * 5 + [1] * 12:
        sizes.append(sizes[-1] + growth)
        assert weight.sum() == 16
    assert trimmed_at == [5, 5]
