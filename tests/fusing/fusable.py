"""A small model of each kind that has fused blocks, with its variants."""

import contextlib
import functools

import pytest
import torch

from anyattn import _stats

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
switch = pytest.importorskip("anyattn.integrations.diffusers").switch

HEADS = {"num_attention_heads": 2, "attention_head_dim": 64}
AXES = 16, 24, 24


def _ids(*sizes):
    return torch.cartesian_prod(*(torch.arange(float(size)) for size in sizes))


def _padding(tokens):
    return torch.arange(tokens) < torch.tensor([[tokens], [3]])


def _flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=8, num_layers=1, num_single_layers=2, joint_attention_dim=16, pooled_projection_dim=8,
        axes_dims_rope=AXES, **HEADS,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 20, 8), "encoder_hidden_states": torch.randn(2, 7, 16),
        "pooled_projections": torch.randn(2, 8), "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": _ids(1, 4, 5), "txt_ids": _ids(7, 1, 1),
    }  # fmt: skip


def _flux2():
    model = diffusers.Flux2Transformer2DModel(
        in_channels=8, num_layers=1, num_single_layers=1, joint_attention_dim=16, axes_dims_rope=(16,) * 4,
        guidance_embeds=False, **HEADS,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 20, 8), "encoder_hidden_states": torch.randn(2, 7, 16),
        "timestep": torch.tensor([0.25, 0.5]), "img_ids": _ids(1, 4, 5, 1), "txt_ids": _ids(1, 1, 1, 7),
    }  # fmt: skip


def _wan(*, timesteps=(2,), has_picture=False, **config):
    config |= {"image_dim": 8, "added_kv_proj_dim": 128} if has_picture else {}
    model = diffusers.WanTransformer3DModel(text_dim=16, ffn_dim=256, num_layers=2, **config, **HEADS)
    return model, {
        "hidden_states": torch.randn(2, 16, 2, 6, 8), "timestep": torch.randint(256, timesteps),
        "encoder_hidden_states": torch.randn(2, 512 if has_picture else 7, 16),
        "encoder_hidden_states_image": torch.randn(2, 5, 8) if has_picture else None,
    }  # fmt: skip


def _qwen_image(shapes=((1, 4, 5),)):
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=8, num_layers=2, joint_attention_dim=16, axes_dims_rope=AXES, zero_cond_t=len(shapes) > 1, **HEADS
    )
    return model, {
        "hidden_states": torch.randn(2, 20 * len(shapes), 8), "encoder_hidden_states": torch.randn(2, 7, 16),
        "encoder_hidden_states_mask": _padding(7), "timestep": torch.tensor([0.25, 0.5]),
        "img_shapes": [list(shapes)] * 2,
    }  # fmt: skip


def _hunyuan_video(**config):
    model = diffusers.HunyuanVideoTransformer3DModel(
        num_layers=1, num_single_layers=2, num_refiner_layers=0, guidance_embeds=False, text_embed_dim=16,
        pooled_projection_dim=8, rope_axes_dim=AXES, **config, **HEADS,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 16, 2, 6, 8), "timestep": torch.tensor([250, 500]),
        "encoder_hidden_states": torch.randn(2, 7, 16), "encoder_attention_mask": _padding(7),
        "pooled_projections": torch.randn(2, 8),
    }  # fmt: skip


def _sd3(**config):
    model = diffusers.SD3Transformer2DModel(
        sample_size=16, num_layers=2, joint_attention_dim=16, caption_projection_dim=128, pooled_projection_dim=8,
        pos_embed_max_size=8, **config, **HEADS,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 16, 8, 10), "encoder_hidden_states": torch.randn(2, 7, 16),
        "pooled_projections": torch.randn(2, 8), "timestep": torch.tensor([250, 500]),
    }  # fmt: skip


def _pixart():
    model = diffusers.PixArtTransformer2DModel(
        sample_size=8, num_layers=2, cross_attention_dim=128, caption_channels=16, **HEADS
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 7, 16),
        "encoder_attention_mask": _padding(7), "timestep": torch.tensor([250, 500]),
    }  # fmt: skip


def _unet():
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",), up_block_types=("UpBlock2D",), block_out_channels=(64,),
        layers_per_block=1, norm_num_groups=8, cross_attention_dim=16, attention_head_dim=1,
    )  # fmt: skip
    return model, {
        "sample": torch.randn(2, 4, 12, 16), "timestep": torch.tensor([250, 500]),
        "encoder_hidden_states": torch.randn(2, 7, 16),
    }  # fmt: skip


def _z_image(*, is_omni=False):
    model = diffusers.ZImageTransformer2DModel(
        dim=128, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=16, axes_dims=AXES,
        axes_lens=(128, 16, 16),
    )  # fmt: skip
    x, text = [torch.randn(16, 1, 8, side) for side in (10, 18)], [torch.randn(tokens, 16) for tokens in (7, 3)]
    inputs = {"x": x, "t": torch.tensor([0.25, 0.5]), "cap_feats": text}
    if is_omni:
        inputs |= {"x": [[it, it.flip(0)] for it in x], "cap_feats": [[it, it] for it in text]}
        inputs |= {"image_noise_mask": [[0, 1]] * 2, "siglip_feats": [None] * 2}
    return model, inputs


MODELS = {
    "flux": _flux, "flux2": _flux2, "wan": _wan, "qwen-image": _qwen_image, "hunyuan-video": _hunyuan_video,
    "sd3.5": functools.partial(_sd3, qk_norm="rms_norm", dual_attention_layers=(0,)),
    "pixart": _pixart, "unet": _unet, "z-image": _z_image,
}  # fmt: skip
VARIANTS = MODELS | {
    "wan-2.2": functools.partial(_wan, timesteps=(2, 24), cross_attn_norm=False),
    "wan-i2v": functools.partial(_wan, has_picture=True),
    "qwen-image-edit": functools.partial(_qwen_image, ((1, 4, 5), (1, 5, 4))),
    "hunyuan-video-i2v": functools.partial(_hunyuan_video, image_condition_type="token_replace"),
    "sd3": _sd3,
    "z-image-omni": functools.partial(_z_image, is_omni=True),
}


def build(name):
    """Its values are bfloat16's, so every dtype runs the same model."""
    model, inputs = VARIANTS[name]()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("pad_token"):
                parameter.normal_()
            elif parameter.dim() == 1 and "norm" in key:  # fresh norms are all alike, which would hide a wrong one
                parameter += torch.randn_like(parameter) / 4
            parameter.copy_(parameter.bfloat16())
    return model, cast(cast(inputs, torch.bfloat16), torch.float32)


def cast(value, *where):
    if isinstance(value, dict):
        return {name: cast(item, *where) for name, item in value.items()}
    if isinstance(value, list):
        return [cast(item, *where) for item in value]
    if not torch.is_tensor(value):
        return value
    return value.to(*where) if value.is_floating_point() else value.to(*where[:-1] or (value.device,))


def add_lora(model, targets=("to_q", "to_k", "to_v", "to_out.0"), **options):
    targets = targets if isinstance(targets, str) else list(targets)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    peft.inject_adapter_in_model(config, model)


def predict(model, inputs):
    output = model(**inputs, return_dict=False)[0]
    return torch.cat([it.flatten() for it in output]) if isinstance(output, list) else output


def loss_of(output):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
    return (output.float() * weights).sum() / 16


def gradients(model):
    found = {name: it.grad.float() for name, it in model.named_parameters() if it.grad is not None}
    model.zero_grad()
    return found


def step(model, inputs):
    """The output and each parameter's gradient."""
    output = predict(model, inputs)
    loss_of(output).backward()
    return {"output": output.detach(), **gradients(model)}


def assert_same(ours, wanted):
    """But for float32's rounding. Some gradients, such as that of a key's bias, are nothing else."""
    assert ours.keys() == wanted.keys()
    floor = 1e-6 * max(tensor.norm() for tensor in wanted.values())
    for name, tensor in wanted.items():
        assert (ours[name] - tensor).norm() <= 1e-4 * tensor.norm() + floor, name


def outcomes():
    """Since the last call: the reasons for which blocks ran unfused, and "" if some ran fused."""
    found = {refusal for feature, _, refusal in _stats.notes if feature == "fuse"}
    _stats.notes.clear()
    return found


@contextlib.contextmanager
def fused(model):
    outcomes()
    with switch(model, fuse=True):
        yield
    assert outcomes() == {""}


def doubled(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        result = function(*arguments, **options)
        return 2 * result if torch.is_tensor(result) else tuple(2 * it for it in result)

    return wrapper


def subclass(thing, method="forward"):
    kind = type(thing)
    thing.__class__ = type(kind.__name__, (kind,), {method: doubled(getattr(kind, method))})


def double_output(_, __, output):
    return doubled(lambda: output)()
