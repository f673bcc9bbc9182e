"""examples/train_lora.py, at tiny sizes."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import anyattn

for package in ("diffusers", "peft", "skimage", "transformers"):
    pytest.importorskip(package)
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import diffusers  # noqa: E402
import train_lora  # noqa: E402
import transformers  # noqa: E402
from lora_demo import InputError, pictures, training  # noqa: E402
from lora_demo.comparison import Comparison, Routing  # noqa: E402
from lora_demo.options import parse  # noqa: E402
from lora_demo.training import Run  # noqa: E402

SMALL = ["--size", "16", "--pretrain-steps", "2"]


def run(output, *options):
    common = ["--device", "cpu", "--steps", "3", "--batch-size", "2", "--output", str(output)]
    status = train_lora.main([*common, *map(str, options)])
    results = output / "training.json"
    return status, json.loads(results.read_text()) if results.exists() else None


def has_trained_lora(unet):
    weights = [parameter for name, parameter in unet.named_parameters() if "lora_B" in name]
    return len(weights) == 4 * len(unet.attn_processors) and all(weight.any() for weight in weights)


def save_tiny_pipeline(folder, xl):
    folder.mkdir()
    letters = [chr(code) + end for code in range(ord("a"), ord("z") + 1) for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)
    text = transformers.CLIPTextConfig(
        vocab_size=len(vocabulary), hidden_size=16, intermediate_size=16, projection_dim=16,
        num_hidden_layers=2, num_attention_heads=2, bos_token_id=0, eos_token_id=1, pad_token_id=1,
    )  # fmt: skip
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    added["projection_class_embeddings_input_dim"] = 16 + 6 * 4
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32 if xl else 16, **(added if xl else {}),
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8), norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
    )  # fmt: skip
    scheduler = diffusers.PNDMScheduler(steps_offset=1, prediction_type="v_prediction" if xl else "epsilon")
    parts = {"unet": unet, "vae": vae, "scheduler": scheduler, "tokenizer": tokenizer}
    parts["text_encoder"] = transformers.CLIPTextModel(text)
    if xl:
        second = transformers.CLIPTextModelWithProjection(text)
        pipeline = diffusers.StableDiffusionXLPipeline(**parts, text_encoder_2=second, tokenizer_2=tokenizer)
    else:
        unused = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        pipeline = diffusers.StableDiffusionPipeline(**parts, **unused)
    pipeline.save_pretrained(folder)
    return pipeline


def test_default_model_trains_through_fused_attention(tmp_path, capsys):
    status, results = run(tmp_path, *SMALL)
    assert status == 0
    assert results["calls"] == {"cpu": 20 * (2 + 3 + 2)}  # 20 layers; pretraining, the LoRA and the previews
    assert "the UNet made 140 " in capsys.readouterr().out
    assert results["runs"]["anyattn"]["losses"] == pytest.approx(results["runs"]["torch"]["losses"], rel=1e-4)
    assert 0 < results["gradient_gap"] < 1e-4
    assert results["runs"]["anyattn"]["peak_bytes"] > 0
    assert (tmp_path / "training.png").stat().st_size > 0
    unet = diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "unet")
    layers = [layer for name, layer in unet.named_modules() if name.endswith(("attn1", "attn2"))]
    assert {layer.inner_dim // layer.heads for layer in layers} == {40, 80, 160}
    unet.load_lora_adapter(tmp_path / "lora", prefix="unet", weight_name="pytorch_lora_weights.safetensors")
    assert has_trained_lora(unet)


@pytest.mark.parametrize(("xl", "dtype"), [(False, "float32"), (True, "bfloat16")], ids=["sd", "sdxl"])
def test_a_pipeline_folder_and_own_pictures_give_a_lora_that_loads(xl, dtype, tmp_path):
    torch.manual_seed(0)
    pipeline = save_tiny_pipeline(tmp_path / "model", xl)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).save(tmp_path / "a.jpg")
    options = ["--model", tmp_path / "model", "--images", tmp_path / "a.jpg", "--dtype", dtype]
    assert run(tmp_path / "out", *options)[0] == 0
    pipeline.load_lora_weights(tmp_path / "out" / "lora")
    assert has_trained_lora(pipeline.unet)


def test_float16_survives_a_first_step_that_overflows(tmp_path, monkeypatch):
    save_tiny_pipeline(tmp_path / "model", xl=False)
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *given, **named: scaler(*given, **named, backoff_factor=2**-30))
    monkeypatch.setattr(training, "_LOSS_SCALE", 2.0**40)
    status, results = run(tmp_path / "out", "--model", tmp_path / "model", "--dtype", "float16")
    assert status == 0
    assert 0 < results["gradient_gap"] < 0.1


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_the_default_dtype_suits_the_card(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert parse(["--device", "cuda"], None).dtype == dtype


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_gpu_defaults_fit_a_6_gib_card(dtype, tmp_path):
    room = 5 << 30  # the rest is for CUDA's context and the desktop
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        short = ["--steps", "3", "--pretrain-steps", "10", "--output", str(tmp_path)]
        assert train_lora.main(["--device", "cuda", "--dtype", dtype, *short]) == 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_lost_gradient_fails_the_run(tmp_path, monkeypatch):
    enable = anyattn.enable

    def enable_with_a_fault():
        undo = enable()
        torch.nn.functional.scaled_dot_product_attention = lambda query, key, value, **options: anyattn.attention(
            query, key, value * 0.5 + value.detach() * 0.5, **options
        )
        return undo

    monkeypatch.setattr(anyattn, "enable", enable_with_a_fault)
    status, results = run(tmp_path, *SMALL)
    assert (status, results["agree"], results["all_fused"]) == (1, False, True)


@pytest.mark.parametrize("losses", [[1.0, 0.6], [1.0, float("nan")]])
def test_curves_that_part_do_not_agree(losses):
    ours, theirs = (Run(curve, first_gradient=torch.ones(3)) for curve in (losses, [1.0, 0.5]))
    assert Comparison.of(theirs, theirs, torch.bfloat16).agree
    assert not Comparison.of(ours, theirs, torch.bfloat16).agree


@pytest.mark.parametrize("calls", [{"cpu": 9}, {"cpu": 11}, {"cpu": 9, "sliced": 1}, {}])
def test_a_call_outside_the_fused_kernels_is_noticed(calls):
    assert not Routing(Counter({(backend, "exact"): count for backend, count in calls.items()}), 10).all_fused


GREY = np.linspace(0, 255, 16 * 16).round().astype(np.uint8).reshape(16, 16)


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held upright
    Image.fromarray(GREY).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.PNG", Image.fromarray(GREY).save),
        ("palette.gif", Image.fromarray(GREY).convert("P").save),
        ("rgba.png", Image.fromarray(GREY).convert("RGBA").save),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK").save),
        ("16-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257).save),
        ("big-endian.tiff", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")).save),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255).save),
        ("rotated.png", save_rotated),
        ("wide.bmp", Image.fromarray(np.pad(GREY, ((0, 0), (9, 9)))).save),
        ("misnamed.jpg", lambda path: Image.fromarray(GREY).save(path, "PNG")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_of_a_picture_reads_the_same(name, save, tmp_path):
    save(tmp_path / name)
    files, _ = pictures.find([tmp_path], tmp_path / "out")
    assert pictures.read(files, 16, "").pixels.tolist() == [[GREY.tolist()] * 3]


def test_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (1, 3), (9, 200, 9, 0)).save(tmp_path / "clear.png")
    assert (pictures.read_picture(tmp_path / "clear.png", 16) == 255).all()


def test_a_folder_with_captions_and_stray_files(tmp_path):
    for folder in ("sub", "out", ".cache"):
        (tmp_path / folder).mkdir()
    for name in ("a.JPG", "b.png", "sub/c.webp", "out/training.png", ".cache/d.png"):
        Image.fromarray(GREY).save(tmp_path / name)
    for name in ("._a.JPG", ".DS_Store", "Thumbs.db"):
        (tmp_path / name).write_bytes(b"junk")
    (tmp_path / "a.txt").write_bytes("a café\r\n".encode("utf-8-sig"))
    (tmp_path / "sub/c.txt").write_bytes("a dog".encode("utf-16"))
    files, skipped = pictures.find([tmp_path], tmp_path / "out")
    assert [file.name for file in skipped] == ["Thumbs.db"]
    assert pictures.read(files, 16, "a photo").captions == ["a café", "a photo", "a dog"]


def test_a_damaged_picture_is_named(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"cut\.png"):
        pictures.read_picture(tmp_path / "cut.png", 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--images", "missing"], "missing does not exist"),
        (["--images", "flux"], "no picture"),
        (["--model", "./missing"], "does not exist"),
        (["--model", "flux"], "is a FluxPipeline"),
        (["--model", "."], "model_index.json"),
        (["--model", "flux/model_index.json"], "one file"),
        (["--size", "20"], "multiple of 8"),
        (["--steps", "1"], "at least 3"),
        (["--device", "cuda:99"], "this machine has cpu"),
    ],
)
def test_bad_input_names_the_cause(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flux").mkdir()
    (tmp_path / "flux" / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    assert run(tmp_path / "out", *options) == (2, None)
    assert message in capsys.readouterr().err
