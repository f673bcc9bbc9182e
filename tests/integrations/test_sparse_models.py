"""The models of diffusers that build a BlockMask, switched, against the same masks in dense form."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import anyattn
from anyattn._attention import blocks
from block_masks import dense_of
from exactness import plain_attention
from rigs import CPU, HOPPER_FLOAT16, MMA_FLOAT32, on

diffusers = pytest.importorskip("diffusers", minversion="0.43")


def kandinsky5(_):
    model = diffusers.Kandinsky5Transformer3DModel(
        in_text_dim=8, in_text_dim2=8, time_dim=16, model_dim=32, ff_dim=16, num_text_blocks=1, num_visual_blocks=2,
        axes_dims=(4, 6, 6), attention_type="nabla",
    )  # fmt: skip
    model.set_attention_backend("flex")
    sparse = {"sta_mask": torch.eye(4, dtype=torch.bool), "P": 0.4, "to_fractal": True}
    inputs = torch.randn(1, 2, 16, 32, 4), torch.randn(1, 5, 8), torch.ones(1), torch.randn(1, 8)
    positions = [torch.arange(size) for size in (2, 8, 16)], torch.arange(5)
    return model, lambda: model(*inputs, *positions, sparse_params=sparse).sample


def wan_animate_2(monkeypatch):
    from diffusers.models.transformers import transformer_wan_animate_2 as wan

    def uncompiled(*arguments, _compile, **options):
        return flex.create_block_mask(*arguments, **options)

    monkeypatch.setattr(wan, "create_block_mask", uncompiled)  # compiling it takes many seconds
    model = wan.WanAnimate2Transformer3DModel(
        text_len=4, in_dim=4, dim=24, ffn_dim=16, freq_dim=8, text_dim=8, out_dim=2, num_heads=2, num_layers=1,
        use_img_emb=False,
    )  # fmt: skip
    reference, video, text = torch.randn(2, 2, 16, 12), torch.randn(2, 3, 16, 12), [torch.randn(4, 8)]
    grid, time = torch.tensor([[2, 8, 6]]), torch.ones(1)

    def run():
        cache = wan.WanAnimate2KVCache(1)
        model([reference], time, text, [reference], cache, "extract", 96, offset_grid_sizes=grid)
        sizes = {"reference_grid_sizes": grid, "origin_len": 5, "origin_area": (128, 96)}
        return model([video], time, text, [video], cache, "cached", 144, **sizes).sample[0]

    return model, run


def anyflow(_):
    model = diffusers.AnyFlowFARTransformer3DModel(
        full_chunk_limit=2, num_attention_heads=2, attention_head_dim=12, in_channels=2, out_channels=2, text_dim=8,
        freq_dim=8, ffn_dim=16, num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    inputs = torch.randn(1, 4, 2, 16, 16), torch.rand(1, 4), torch.rand(1, 4), torch.randn(1, 5, 8)
    return model, lambda: model(*inputs, chunk_partition=[1, 2, 1]).sample


def qwen_image_21(_):
    from diffusers.models.transformers import transformer_qwenimage21 as qwen

    model = qwen.QwenImage21Transformer2DModel(
        in_channels=4, out_channels=4, num_layers=1, attention_head_dim=16, num_attention_heads=2, context_in_dim=8,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    model.transformer_blocks[0].attn.set_processor(qwen.QwenImage21FlexAttnProcessor())
    is_image, is_text = (torch.arange(46) >= 10).expand(2, -1), torch.arange(10) < torch.tensor([[10], [6]])
    inputs = torch.randn(2, 144, 4), torch.randn(2, 10, 8), torch.rand(2), [[(1, 12, 12)]] * 2, is_image, is_text
    return model, lambda: model(*inputs).sample


def ltx2_decoder(_):
    model = diffusers.LTX2VideoDiffusionDecoderModel(
        latent_channels=4, patch_size=1, decoder_head_dim=16, decoder_stage_channels=(16,) * 5,
        decoder_stage_depths=(1,) * 5, decoder_stage_kernels=((3, 3, 3),) * 4, decoder_stage5_kernel=(3, 3, 3),
        decoder_upsample_strides=((1, 2, 2), (1, 1, 1), (1, 1, 1), (1, 1, 1)), decoder_t_emb_dim=16,
        decoder_upsample_channel_reductions=(1,) * 4, spatial_compression_ratio=2, temporal_compression_ratio=1,
    )  # fmt: skip
    latents = torch.randn(1, 4, 3, 4, 4)
    return model, lambda: model(latents, torch.Generator(latents.device).manual_seed(0)).sample


@on(CPU, MMA_FLOAT32, HOPPER_FLOAT16)
@pytest.mark.parametrize("build", [kandinsky5, wan_animate_2, anyflow, qwen_image_21, ltx2_decoder])
def test_outputs_and_gradients_match(rig, build, monkeypatch):
    """The weights stay in float32, and only attention gets the rig's dtype, so that its errors are not drowned."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry as registry

    from anyattn.integrations.diffusers import switch

    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.device(rig.device):
        model, run = build(monkeypatch)
    for parameter in model.to(rig.device).parameters():  # gates that start at zero would hide the attention
        torch.nn.init.normal_(parameter, std=0.3)

    def results():
        output = run()
        return output, torch.autograd.grad(output.sin().sum(), list(model.parameters()), materialize_grads=True)

    def in_dtype(query, key, value, attend=flex.flex_attention, **options):
        return attend(*(tensor.to(rig.dtype) for tensor in (query, key, value)), **options).float()

    monkeypatch.delattr(blocks, "_run_in_torch")  # every mask_mod is traced
    anyattn.stats(reset=True)
    with switch(model), monkeypatch.context() as patch:
        patch.setattr(flex, "flex_attention", in_dtype)
        ours = results()
    backends = {backend for backend, _ in anyattn.stats()}
    assert backends - {"mma"} <= {rig.backend} <= backends
    masks = []

    def densely(query, key, value, block_mask, scale, **_):
        masks.append(None if block_mask is None else dense_of(block_mask, *query.shape[:2]))
        return plain_attention(query.double(), key.double(), value.double(), masks[-1], scale=scale)[0].float()

    monkeypatch.setattr(flex, "flex_attention", densely)
    wanted = results()
    assert any(mask is not None and not mask.all() for mask in masks)
    tolerance = 1e-4 if rig.dtype == torch.float32 else 10 * torch.finfo(rig.dtype).eps
    for pair in (ours[:1], wanted[:1]), (ours[1], wanted[1]):
        result, reference = (torch.cat([tensor.flatten() for tensor in tensors]) for tensors in pair)
        assert (result - reference).norm() < tolerance * reference.norm()
