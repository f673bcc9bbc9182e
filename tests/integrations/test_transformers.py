"""`attn_implementation="anyattn"`."""

import pytest
import torch

import anyattn
from rigs import CPU, HOPPER, MMA, on
from whole_models import Reference, pretrained

transformers = pytest.importorskip("transformers")

from anyattn.integrations.transformers import register  # noqa: E402

T5 = {"d_model": 64, "d_kv": 64, "d_ff": 64, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
USUAL = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "clip": ("CLIPTextModel", {**USUAL, "bos_token_id": 0, "eos_token_id": 1}),
    "t5": ("T5EncoderModel", T5),
    "umt5": ("UMT5EncoderModel", T5),
    "qwen2": ("Qwen2Model", {**USUAL, "num_key_value_heads": 1}),
}


@pytest.fixture(autouse=True)
def _register():
    register()


def build(kind, config, implementation):
    kind = getattr(transformers, kind)
    return kind._from_config(kind.config_class(vocab_size=50, **config), attn_implementation=implementation).eval()


def prompts(padded, device="cpu"):
    inputs = {"input_ids": torch.randint(2, 50, (3, 77), device=device)}
    if padded:
        inputs["attention_mask"] = (torch.arange(77) < torch.tensor([[77], [9], [40]])).long().to(device)
    return inputs


@on(CPU, HOPPER, MMA)
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("name", list(MODELS))
def test_outputs_and_gradients_are_sdpas(name, padded, rig):
    theirs, ours = (build(*MODELS[name], it).to(rig.device, rig.dtype) for it in ("sdpa", "anyattn"))
    ours.load_state_dict(theirs.state_dict())
    inputs = prompts(padded, rig.device)
    reference = Reference(theirs, inputs, rig.dtype)
    assert any("relative_attention_bias" in module for module in reference.wanted) == name.endswith("t5")
    if rig == MMA:  # the name has no choice of back end, and this card's first is hopper
        with anyattn.enable(backend="mma"):
            reference.check(theirs, inputs, "mma")
    else:
        reference.check(ours, inputs, rig.backend)


def test_a_prompt_that_is_all_padding_is_as_with_sdpa():
    theirs, ours = (build(*MODELS["t5"], implementation) for implementation in ("sdpa", "anyattn"))
    ours.load_state_dict(theirs.state_dict())
    inputs = prompts(padded=True)
    inputs["attention_mask"][1] = 0
    torch.testing.assert_close(ours(**inputs)[0], theirs(**inputs)[0], atol=1e-4, rtol=1e-4)


def test_the_softcap_and_the_sliding_window_are_as_with_eager():
    config = {**USUAL, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 0.01}
    theirs, ours = (build("Gemma2Model", config, implementation) for implementation in ("eager", "anyattn"))
    ours.load_state_dict(theirs.state_dict())
    inputs = prompts(padded=False)
    torch.testing.assert_close(ours(**inputs)[0], theirs(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert anyattn.stats() == {("cpu", "exact"): 2}


def test_dropout_applies_in_training_only():
    model, inputs = build("CLIPTextModel", MODELS["clip"][1] | {"attention_dropout": 0.5}, "anyattn"), prompts(False)
    assert torch.equal(model(**inputs)[0], model(**inputs)[0])
    assert not torch.equal(model.train()(**inputs)[0], model(**inputs)[0])


def as_eager_and_anyattn(kind, config):
    theirs, ours = (build(kind, config, implementation) for implementation in ("eager", "anyattn"))
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


@pytest.mark.parametrize(("kept", "static"), [(4, False), (1, True), (4, True)])
def test_gemma_4_drops_queries_as_with_eager(kept, static):
    config = {
        **USUAL, "num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 16, "global_head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8,
    }  # fmt: skip
    inputs, logits = prompts(padded=False), []
    for model in as_eager_and_anyattn("Gemma4ForCausalLM", config):
        cache = {"cache": transformers.StaticCache(model.config, 90)} if static else {}
        logits.append(model(**inputs, logits_to_keep=kept, **cache).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("LayoutLMModel", USUAL),  # its layers do not say that they are not causal
        ("SplinterModel", USUAL),
        ("Qwen2Model", MODELS["qwen2"][1]),
    ],
)
def test_layers_are_causal_only_where_eager_is_and_idle_keywords_pass(kind, config):
    inputs = prompts(padded=False)
    outputs = [model(**inputs, idle=torch.ones(1))[0] for model in as_eager_and_anyattn(kind, config)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_a_model_compiles_into_one_graph():
    model, inputs = build(*MODELS["qwen2"], "anyattn"), {**prompts(padded=False), "use_cache": False, "idle": 1}
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(**inputs)[0], model(**inputs)[0])


def test_what_cannot_be_honoured_raises():
    query, attend = torch.randn(1, 2, 3, 8), transformers.AttentionInterface()["anyattn"]
    for name in "s_aux", "sinks", "block_indices", "something_new":
        with pytest.raises(NotImplementedError, match=f"passes {name}="):
            attend(torch.nn.Identity(), query, query, query, None, **{name: torch.zeros(2)})
    sinks = {**USUAL, "num_key_value_heads": 1, "num_local_experts": 2, "num_experts_per_tok": 1}
    with pytest.raises(NotImplementedError, match="GptOssAttention passes s_aux="):
        build("GptOssModel", sinks, "anyattn")(**prompts(padded=False))
    with pytest.raises(NotImplementedError, match="output_attentions"):
        build(*MODELS["qwen2"], "anyattn")(**prompts(padded=False), output_attentions=True)
    with pytest.raises(NotImplementedError, match="BloomModel has attention code of its own"):
        build("BloomModel", {"hidden_size": 16, "n_layer": 1, "n_head": 2}, "anyattn")(**prompts(padded=True))


def test_pretrained_t5_encodes_and_translates_as_with_sdpa():
    tokenizer = pretrained(transformers.AutoTokenizer.from_pretrained, "google-t5/t5-small")
    texts = [f"translate English to German: {text}" for text in ("A cat.", "The old house stands by a small lake.")]
    inputs, states, words = tokenizer(texts, padding=True, return_tensors="pt"), [], []
    for implementation in ("sdpa", "anyattn"):
        load = transformers.T5ForConditionalGeneration.from_pretrained
        model = pretrained(load, "google-t5/t5-small", attn_implementation=implementation)
        states.append(model.encoder(**inputs)[0].detach())
        words.append(tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=12), skip_special_tokens=True))
    torch.testing.assert_close(states[1], states[0], atol=1e-5, rtol=1e-4)
    assert words[1] == words[0]
    assert "Katze" in words[1][0]
    assert set(anyattn.stats()) == {("cpu", "exact")}


def test_a_pretrained_vision_transformer_is_as_with_sdpa():
    model = pretrained(transformers.AutoModel.from_pretrained, "facebook/dinov2-small", attn_implementation="sdpa")
    inputs = {"pixel_values": torch.nn.functional.interpolate(torch.randn(1, 3, 9, 9), 112, mode="bicubic")}
    reference = Reference(model, inputs, torch.float32)
    model.set_attn_implementation("anyattn")
    reference.check(model, inputs, "cpu")
