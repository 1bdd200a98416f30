"""Each cut against the dense model under a mask, which is written here without prunelab's finders."""

import copy

import pytest
import timm
import torch
from torch import nn

from prunelab.models.depth import BlockRemover
from prunelab.models.kinds.encoders import ImageTextModel
from prunelab.models.kinds.image import wrap_image_model
from prunelab.models.source import locate
from prunelab.structure.cuts import Cut, apply_cuts, install, installed, with_cuts
from prunelab.structure.tokens import merged, patch_shares, set_merging
from tests import kinds, tiny

TOKENS = tiny.tokens(2, 12)
EXPERTS = ("qwen3_moe", "granitemoe", "gpt_oss")


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=1e-3)


def mask_inputs(layer, kept, units, axis=-1):
    def masked(_, args):
        mask = torch.zeros(units).index_fill(0, torch.as_tensor(kept, dtype=torch.long), 1)
        x = args[0].movedim(axis, -1)
        return ((x * mask.repeat_interleave(x.shape[-1] // units)).movedim(-1, axis),)

    layer.register_forward_pre_hook(masked)


def generated(module):
    return module.generate(TOKENS, max_new_tokens=4, min_new_tokens=4, do_sample=False, num_beams=2)


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gemma2", "opt", "gpt2", "gpt_neox"])
def test_cut_heads_equal_masked_ones_also_with_a_cache_and_when_restored(family):
    model = tiny.language_model(family)
    masked, choices = copy.deepcopy(model.module), [[0, 3], [2, 3]]  # a query of each group; a whole group
    assert [group.width for group in model.heads] == [4, 4]
    for group, kept in zip(model.heads, choices, strict=True):
        mask_inputs(masked.get_submodule(group.name), kept, 4)
    before = model.module.num_parameters()
    apply_cuts(model.heads, [Cut(torch.tensor(each)) for each in choices])
    close(model.logits(TOKENS), expected := masked(TOKENS).logits)
    assert torch.equal(generated(model.module), generated(masked))
    assert model.module.num_parameters() < before
    close((twin := model.copy()).logits(TOKENS), expected)
    for group in twin.heads:
        install(group.restored())
    close(twin.logits(TOKENS), expected)
    assert (twin.module.num_parameters(), twin.cut_heads) == (before, [])


def test_a_whole_group_shrinks_the_cache_and_a_query_head_does_not():
    model = tiny.language_model()
    apply_cuts(model.heads, [Cut(torch.tensor([0, 3])), Cut(torch.tensor([2, 3]))])
    cache = next(each for name, each in model.module(TOKENS, use_cache=True).items() if name != "logits")
    assert [layer.keys.shape[1] for layer in cache.layers] == [2, 1]


def test_two_towers_of_one_width_keep_their_own_heads(tmp_path):
    model = ImageTextModel.load(locate(str(kinds.store("CLIPModel", tmp_path))))
    assert {(group.name.partition("_")[0], group.width) for group in model.heads} == {("vision", 2), ("text", 4)}


def test_heads_whose_place_gives_them_a_slope_are_not_offered():
    model = tiny.language_model("bloom")
    assert (model.heads, model.fixed_heads) == ([], ["transformer.h.*.self_attention.dense"])


@pytest.mark.parametrize("family", ["timm-vit", "vit", "dinov2", "timm-swin"])
def test_an_image_models_cut_heads_equal_masked_ones(family):
    model = tiny.image_model(family)
    masked, group, pixels = model.copy(), model.heads[-1], tiny.pixels(model, 2)
    mask_inputs(masked.module.get_submodule(group.name), [1], 2)
    apply_cuts([group], [Cut(torch.tensor([1]))])
    close(model.logits(pixels), masked.logits(pixels))


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_emptied_sublayers_equal_masked_ones(family):
    model = tiny.language_model(family)
    masked, gone = copy.deepcopy(model.module), [model.groups[0], model.heads[1]]
    for group in gone:
        mask_inputs(masked.get_submodule(group.name), [], 1)
    apply_cuts(gone, [Cut(torch.arange(0))] * 2)
    close(model.logits(TOKENS), masked(TOKENS).logits)
    assert torch.equal(generated(model.module), generated(masked))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("gemma2", {"layer_types": ["sliding_attention", "full_attention"] * 2})],
)
def test_a_removed_block_equals_one_that_is_passed_over(family, changes):
    model = tiny.language_model(family, num_hidden_layers=4, **changes)
    skipping = copy.deepcopy(model.module)
    skipping.model.layers[1].register_forward_hook(lambda _, args, output: args[0])
    BlockRemover(model).remove({model.module.model.layers[1]})
    close(model.logits(TOKENS), skipping(TOKENS).logits)
    assert torch.equal(generated(model.module), generated(skipping))
    assert model.stock_config()["num_hidden_layers"] == len(model.blocks) == 3


def test_a_block_stays_if_the_next_would_be_built_otherwise_in_its_place():
    model = tiny.language_model("gpt2", n_layer=3, scale_attn_by_inverse_layer_idx=True)
    _, middle, last = model.blocks.values()
    assert BlockRemover(model).without({middle}) is None
    assert BlockRemover(model).without({last}) is not None


def mixture_model(family):
    if family == "qwen3_moe":
        return tiny.language_model(family)
    return tiny.language_model(family, num_local_experts=4, num_experts_per_tok=2)


@pytest.mark.parametrize("family", EXPERTS)
def test_removed_experts_equal_ones_that_the_router_never_chooses(family):
    model, kept = mixture_model(family), torch.tensor([0, 2, 3])
    barred = copy.deepcopy(model.module)
    routers = [each.weight for name, each in barred.named_modules() if name.endswith((".gate", ".router"))]

    class Barring(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            if func is nn.functional.linear and any(args[1] is each for each in routers):
                output[..., 1] = -torch.inf
            return output

    with Barring():
        expected = barred(TOKENS).logits
    assert not torch.allclose(model.logits(TOKENS), expected, atol=1e-2)
    with installed([change for mixture in model.moe_layers for change in mixture.without_experts(kept)]):
        close(model.logits(TOKENS), expected)


@pytest.mark.parametrize("family", EXPERTS)
@pytest.mark.parametrize("padding", [0, 4])
def test_an_experts_cut_channels_equal_masked_ones(family, padding):
    model = mixture_model(family)
    mixture, masked = model.moe_layers[0], copy.deepcopy(model.module)
    kept = torch.stack([torch.arange(mixture.width).roll(3 * expert)[:8].sort().values for expert in range(4)])
    down = masked.get_submodule(mixture.name).down_proj
    mask = torch.zeros(4, mixture.width).scatter(1, kept, 1)
    down *= mask[:, :, None] if family == "gpt_oss" else mask[:, None]
    with with_cuts([mixture], [Cut(kept, padding=padding)]):
        assert mixture.width == 8 + padding
        close(model.logits(TOKENS), masked(TOKENS).logits)


@pytest.mark.parametrize("name", ["mobilenetv2_035", "mobilenetv3_small_050", "test_efficientnet"])
def test_channels_through_depthwise_convolutions_and_gates_equal_masked_ones(name):
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=10, pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    pixels = torch.randn(8, 3, 32, 32)
    for each in module.modules():
        if isinstance(each, nn.BatchNorm2d):
            each.momentum = 1  # so that one pass gives statistics under which the signal survives
    module.train()(pixels)
    model = wrap_image_model(module.eval().requires_grad_(False))
    masked, groups = copy.deepcopy(module), [group for group in model.groups if not group.is_plain]
    expanding = [
        path
        for path, each in module.named_modules()
        if path.endswith("conv_pwl") and hasattr(module.get_submodule(path[:-9]), "conv_dw")
    ]
    assert [group.name for group in groups] == expanding
    for group in groups:
        mask_inputs(masked.get_submodule(group.name[:-9]).se, range(0, group.width, 2), group.width, 1)
    apply_cuts(groups, [Cut(torch.arange(0, group.width, 2)) for group in groups])
    torch.testing.assert_close(module(pixels), masked(pixels), atol=2e-3, rtol=1e-2)


def plain_merge(hidden, sizes, traits, worth, count, prefix):
    def cost(a, b):
        return float(
            (1 - torch.cosine_similarity(traits[a], traits[b], 0)) * worth[a] * worth[b] / (worth[a] + worth[b])
        )

    pairs = [
        (a, min(range(prefix + 1, len(hidden), 2), key=lambda b: cost(a, b))) for a in range(prefix, len(hidden), 2)
    ]
    members = {place: [place] for place in range(len(hidden))}
    for a, b in sorted(pairs, key=lambda pair: cost(*pair))[:count]:
        members[b] += members.pop(a)
    return torch.stack([sizes[each] @ hidden[each] / sizes[each].sum() for each in members.values()])


@pytest.mark.parametrize("seed", range(5))
def test_merging_equals_a_plain_loop(seed):
    torch.manual_seed(seed)
    sizes = torch.randint(1, 4, (2, 12)).float()
    given = torch.randn(2, 12, 5), sizes, torch.randn(2, 12, 3), torch.rand(2, 12)
    got, totals, _ = merged(*given, seed + 1, seed % 3)
    close(got, torch.stack([plain_merge(*each, seed + 1, seed % 3) for each in zip(*given, strict=True)]))
    close(totals.sum(1), sizes.sum(1))


@pytest.mark.parametrize("family", ["timm-vit", "dinov2"])
def test_merging_equal_tokens_changes_nothing(family):
    """That takes attention that is weighted by size, and for Dinov2's mean over patches, a token for each again."""
    model = tiny.image_model(family)
    for name, parameter in model.module.named_parameters():
        if "pos" in name:
            parameter.zero_()
    pixels = tiny.pixels(model, 3)
    pixels[..., 4:, :] = pixels[..., :4, :4].repeat(1, 1, 3, 4)
    dense, lengths = model.logits(pixels), []
    set_merging(model.image_blocks, [4, 2, 0], 1)
    model.image_blocks[2].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    close(model.logits(pixels), dense)
    close(model.copy().logits(pixels), dense)
    assert lengths[0] == 17 - 6
    assert list(patch_shares(model.image_blocks, model.traced_pass).values()) == [1, 12 / 16, 10 / 16]
