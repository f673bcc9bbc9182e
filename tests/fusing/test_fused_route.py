"""A block runs fused only while nothing has changed that its fused form would miss."""

import copy
import functools
import inspect
import io
import sys
import textwrap
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anyattn
from anyattn._fusing import fingerprints, fuse_blocks
from anyattn._fusing.models import RECIPES
from anyattn.integrations.diffusers import register, switch
from fusable import (
    MODELS,
    VARIANTS,
    add_lora,
    assert_same,
    build,
    diffusers,
    double_output,
    doubled,
    gradients,
    loss_of,
    outcomes,
    predict,
    step,
    subclass,
)  # fmt: skip
from whole_models import CountCalls

flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")


@pytest.fixture(autouse=True)
def _no_outcomes():
    outcomes()


def edited(function, old, new):
    """As a script patches a library: from its source, in its module, and under its file's name."""
    code = function.__code__
    source = "\n" * (code.co_firstlineno - 1) + textwrap.dedent(inspect.getsource(function)).replace(old, new)
    names = {}
    exec(compile(source, code.co_filename, "exec"), function.__globals__, names)
    return names[function.__name__]


def in_8_bits(module):
    return module.requires_grad_(False).to(torch.float8_e4m3fn)


def patch_with(wrap, owner, name):
    return lambda _, patch: patch.setattr(owner, name, wrap(getattr(owner, name)))


CHANGES = {
    "it has a hook": lambda block, _: block.register_forward_hook(double_output),
    "attn.norm_q has a hook": lambda block, _: block.attn.norm_q.register_forward_hook(double_output),
    "norm1.norm has a hook": lambda block, _: block.norm1.norm.register_forward_pre_hook(lambda _, x: x[0].flip(1)),
    "norm2 has a hook": lambda block, _: block.norm2.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
    "it is a ": lambda block, _: subclass(block),
    "attn.norm_k is a ": lambda block, _: subclass(block.attn.norm_k),
    "attn.processor is a ": lambda block, _: subclass(block.attn.processor, "__call__"),
    "norm2 is a torch.nn.modules.container.Seq": lambda block, _: setattr(block, "norm2", nn.Sequential(nn.Tanh())),
    "the forward of it": lambda block, patch: patch.setattr(block, "forward", doubled(block.forward)),
    "the forward of attn": lambda block, patch: patch.setattr(block.attn, "forward", doubled(block.attn.forward)),
    "unusual eps": lambda block, _: setattr(block.attn.norm_q, "eps", None),
    "unusual bias": lambda block, _: setattr(
        block, "norm2", in_8_bits(diffusers.models.normalization.FP32LayerNorm(128))
    ),
    "FluxTransformerBlock.forward is not": patch_with(doubled, flux.FluxTransformerBlock, "forward"),
    "FluxAttnProcessor.__call__ is not": patch_with(doubled, flux.FluxAttnProcessor, "__call__"),
    "LayerNorm.forward is not torch's": patch_with(doubled, nn.LayerNorm, "forward"),
    "rms_norm is not torch's": patch_with(doubled, nn.functional, "rms_norm"),
    "given a __call__": patch_with(doubled, nn.RMSNorm, "__call__"),
    "apply_rotary_emb is not": patch_with(lambda it: edited(it, "* cos +", "* cos -"), flux, "apply_rotary_emb"),
    # These are still called, so the block stays fused.
    "+linear": lambda block, _: block.attn.to_q.register_forward_hook(double_output),
    "+feed-forward": lambda block, _: subclass(block.ff),
    "+affine": lambda block, _: setattr(block, "norm2", nn.LayerNorm(128, eps=0.5)),
    "+eps": lambda block, _: setattr(block.attn.norm_added_q, "eps", 0.5),
    "+dispatch": patch_with(doubled, flux, "dispatch_attention_fn"),
}


@pytest.mark.parametrize("reason", list(CHANGES))
def test_a_change_after_the_switch(reason, monkeypatch):
    model, inputs = build("flux")
    with switch(model, fuse=True):
        before = predict(model, inputs)
        assert outcomes() == {""}
        CHANGES[reason](model.transformer_blocks[0], monkeypatch)
        ours, refusals = step(model, inputs), outcomes() - {""}
    assert [reason in refusal for refusal in refusals] == ([] if reason[0] == "+" else [True])
    assert reason == "norm2 has a hook" or not torch.equal(before, ours["output"])
    assert_same(ours, step(model, inputs))
    monkeypatch.undo()
    if "is not" in reason:
        with switch(model, fuse=True):
            predict(model, inputs)
        assert outcomes() == {""}


def test_a_global_hook_and_unusual_arguments():
    model, inputs = build("flux")
    masked = inputs | {"joint_attention_kwargs": {"attention_mask": torch.rand(27, 27) < 0.5}}
    wanted = predict(model, masked)
    with fuse_blocks(model):
        assert torch.equal(predict(model, masked), wanted)
        assert outcomes() == {"it was called with an unusual joint_attention_kwargs"}
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            predict(model, inputs)
        assert outcomes() == {"a hook is registered for all modules"}
        with pytest.raises(TypeError, match=r"forward\(\) missing"):
            model.transformer_blocks[0](torch.randn(1, 2, 128))


def calls_inside_blocks(model, inputs):
    """The code that runs inside the blocks, and the modules whose forward does."""
    codes, modules, blocks = set(), set(), {it for it in model.modules() if type(it).__name__ in RECIPES}
    inside = []

    def watch(frame, event, _):
        code = frame.f_code
        if event == "call" and not inside and code.co_name == "__call__" and frame.f_locals["self"] in blocks:
            inside.append(frame)
        elif event == "return" and inside and frame is inside[0]:
            inside.clear()
        elif event == "call" and inside and "anyattn" not in frame.f_globals.get("__name__", ""):
            codes.add(code)
            modules.update([frame.f_locals["self"]] if code.co_name == "forward" else [])

    sys.setprofile(watch)
    try:
        predict(model, inputs)
    finally:
        sys.setprofile(None)
    return codes, modules


@pytest.mark.parametrize("name", list(VARIANTS))
def test_all_that_is_bypassed_is_watched(name):
    model, inputs = build(name)
    with fuse_blocks(model):
        predict(model, inputs)
        assert outcomes() == {""}
        fused_codes, fused_modules = calls_inside_blocks(model, inputs)
    codes, modules = calls_inside_blocks(model, inputs)

    things = [*modules, *(it.processor for it in modules if hasattr(it, "processor"))]
    entries = [entry for it in things if (known := fingerprints.known(type(it))) for entry in known.functions]
    watched = {entry.code for entry in entries if isinstance(entry.code, types.CodeType)}
    watched |= {inner for code in watched for inner in code.co_consts if isinstance(inner, types.CodeType)}
    missed = {code.co_name for code in codes - fused_codes - watched if "diffusers/models" in code.co_filename}
    assert not missed

    assert modules - fused_modules
    with fuse_blocks(model), torch.no_grad():
        for module in modules - fused_modules:
            block = next(it for it in model.modules() if type(it).__name__ in RECIPES and module in it.modules())
            with module.register_forward_hook(lambda *_: None):
                assert "has a hook" in RECIPES[type(block).__name__].refusal(block, (), {})


def test_another_class_of_a_known_name_is_refused():
    from diffusers.models.transformers.transformer_z_image import FeedForward

    assert "FeedForward.forward is not" in fingerprints.known(FeedForward).refusal()


def test_the_fingerprints_ignore_comments_and_nothing_else(tmp_path):
    def fingerprint(name, source):
        (tmp_path / name).write_text(source)
        return fingerprints.fingerprint(compile(source, tmp_path / name, "exec").co_consts[-2])

    source = "def f(x, y=None):\n    return f'{x!r:>4}', x[1:, ...] + 1.5\n"
    assert fingerprint("a.py", source) == "326b37cff1"  # in every version of Python
    assert fingerprint("b.py", source.replace("):\n", "):  # why\n    'What.'\n")) == fingerprint("a.py", source)
    assert fingerprint("c.py", source.replace("+", "-")) != fingerprint("a.py", source)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("event", ["closed", "opened", "hooked", "unhooked"])
def test_a_recomputation_takes_its_forwards_route(event, is_reentrant):
    model, inputs = build("wan")
    model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=is_reentrant))
    norm, calls = model.blocks[1].norm3, []
    wanted = step(model, inputs)
    hook = functools.partial(norm.register_forward_hook, lambda *_: calls.append(True))

    undo = None if event == "opened" else switch(model, fuse=True)
    handle = hook() if event == "unhooked" else None
    output = predict(model, inputs)
    {"closed": lambda: undo.close(), "opened": lambda: switch(model, fuse=True), "hooked": hook}.get(
        event, lambda: handle.remove()
    )()
    predict(model, inputs)  # by the other route
    calls.clear()
    loss_of(output).backward()
    assert_same({"output": output.detach(), **gradients(model)}, wanted)
    assert not calls


def test_a_recomputation_keeps_the_order_of_the_streams():
    model, inputs = build("flux")
    wanted = step(model, inputs)
    model.enable_gradient_checkpointing()
    with switch(model, fuse=True):
        with model.transformer_blocks[0].ff_context.register_forward_hook(lambda *_: None):
            output = predict(model, inputs)
        loss_of(output).backward()
    assert_same({"output": output.detach(), **gradients(model)}, wanted)


def test_nested_checkpoints_and_kept_attention():
    model, inputs = build("flux")
    wanted = step(model, inputs)
    model.enable_gradient_checkpointing()
    with switch(model, fuse=True), anyattn.keep_attention():
        output = checkpoint(lambda: predict(model, inputs), use_reentrant=False)
    loss_of(output).backward()
    assert_same({"output": output.detach(), **gradients(model)}, wanted)
    assert outcomes() == {""}


def test_copies_pickles_and_undoing():
    model, inputs = build("flux")
    attributes = [set(vars(module)) for module in model.modules()]
    wanted, keys = step(model, inputs), list(model.state_dict())
    with fuse_blocks(model):
        with fuse_blocks(model):
            torch.save(model, file := io.BytesIO())
        copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert list(model.state_dict()) == keys
        for it in model, *copies:
            assert_same(step(it, inputs), wanted)
            assert outcomes() == {""}
    for it in model, *copies:
        assert torch.equal(predict(it, inputs), wanted["output"])
    assert not outcomes()
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_lora_is_loaded_fused_and_saved(tmp_path):
    model, inputs = build("flux")
    plain = copy.deepcopy(model)
    with switch(model, fuse=True):
        add_lora(model, ("to_q", "proj_mlp", "norm1.linear"))
        model._hf_peft_config_loaded = True
        model.save_lora_adapter(tmp_path)
        plain.load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
        torch.testing.assert_close(predict(model, inputs), predict(plain, inputs))
        model.fuse_lora()
        model.unload_lora()
        torch.testing.assert_close(predict(model, inputs), predict(plain, inputs))
    assert outcomes() == {""}


@pytest.mark.parametrize("is_after", [False, True])
def test_diffusers_own_hooks(is_after):
    def hook(model):
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0))

    def run(model):
        with torch.no_grad(), model.cache_context("cond"):
            return predict(model, inputs)

    model, inputs = build("flux")
    plain = copy.deepcopy(model)
    hook(plain)
    if not is_after:
        hook(model)
    with switch(model, fuse=True):
        if is_after:
            hook(model)
        torch.testing.assert_close(run(model), run(plain))
        assert outcomes() == {"the forward of it has been wrapped or replaced"}
        model.disable_cache()
        torch.testing.assert_close(run(model), run(plain))
        assert outcomes() == {""}


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_offloading(level, tmp_path):
    model, inputs = build("flux")
    with torch.no_grad():
        wanted = predict(model, inputs)
        with switch(model, fuse=True):
            options = {"offload_type": level, "num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path)}
            model.enable_group_offload(torch.device("cpu"), **options)
            for _ in range(2):
                torch.testing.assert_close(predict(model, inputs), wanted)


def test_selective_checkpoints_and_inference_mode():
    model, inputs = build("flux")
    wanted = step(model, inputs)
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=False, context_fn=saving))
    with switch(model, fuse=True):
        assert_same(step(model, inputs), wanted)
        with torch.inference_mode():
            torch.testing.assert_close(predict(model, inputs), wanted["output"])
    assert outcomes() == {""}


@pytest.mark.parametrize("is_whole", [False, True])
def test_compiled_blocks_are_left_to_the_compiler(is_whole):
    model, inputs = build("flux")
    model.enable_gradient_checkpointing()
    wanted = step(model, inputs)
    torch.compiler.reset()
    with switch(model, fuse=True):
        (model.compile if is_whole else model.compile_repeated_blocks)(fullgraph=True, backend="eager")
        assert_same(step(model, inputs), wanted)
    assert outcomes() == (set() if is_whole else {"it is compiled"})


def test_each_class_has_its_own_limit_of_recompilations():
    model, _ = build("flux")
    inputs = torch.randn(1, 4, 128), torch.randn(1, 2, 128), torch.randn(1, 128)
    torch.compiler.reset()
    with fuse_blocks(model), torch._dynamo.config.patch(cache_size_limit=1), torch.no_grad():
        for block in model.transformer_blocks[0], model.single_transformer_blocks[0]:
            compiled = torch.compile(block, fullgraph=True, backend="eager")
            torch.testing.assert_close(compiled(*inputs), block(*inputs))


@pytest.mark.parametrize("name", list(MODELS))
def test_attention_is_still_seen(name, seen_options):
    model, inputs = build(name)
    with CountCalls() as theirs:
        predict(model, inputs)
    layer = next(key for key, it in model.named_modules() if hasattr(it, "to_q"))
    with switch(model, {layer: "int8"}, fuse=True), CountCalls() as ours:
        predict(model, inputs)
    assert outcomes() == {""}
    assert ours.count == theirs.count
    assert sorted(options.precision for options in seen_options) == ["exact"] * (ours.count - 1) + ["int8"]


def test_a_named_back_end_is_kept(seen_options):
    model, inputs = build("wan")
    register()
    model.blocks[0].attn1.set_attention_backend("anyattn_int8")
    with fuse_blocks(model):
        predict(model, inputs)
    assert [options.precision for options in seen_options] == ["int8"]


def test_transforms():
    model, inputs = build("flux")
    x, run = inputs["hidden_states"], lambda x: predict(model, inputs | {"hidden_states": x})
    results = []
    for fuse in False, True:
        with switch(model, fuse=fuse):
            results.append((torch.func.jvp(run, (x,), (x,)), torch.func.grad(lambda x: loss_of(run(x)))(x)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert outcomes() == {""}


def test_pipelines_and_bad_arguments(capsys):
    model, inputs = build("pixart")
    with switch(types.SimpleNamespace(components={"transformer": model, "vae": nn.Linear(1, 1)}), fuse=True):
        predict(model, inputs)
    assert outcomes() == {""}
    switch(nn.Linear(1, 1), fuse=True).close()
    assert "Linear runs without fuse: none of its blocks has a fused form" in capsys.readouterr().err
    with pytest.raises(TypeError, match="fuse"):
        switch(model, fuse="no")
    with pytest.raises(ValueError, match="no unet or transformer"):
        switch(types.SimpleNamespace(components={"prior": model}), graphs=True)
    predict(model, inputs)
    anyattn.stats(reset=True)
    predict(model, inputs)
    assert not anyattn.stats()
