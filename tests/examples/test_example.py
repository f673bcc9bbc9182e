"""The examples, at tiny sizes."""

import contextlib
import json
import shutil
import sys
import types
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import anyattn

for package in ("diffusers", "peft", "skimage", "transformers"):
    pytest.importorskip(package)
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import diffusers  # noqa: E402
import sample  # noqa: E402
import textual_inversion  # noqa: E402
import train_lora  # noqa: E402
from lora_demo import InputError, models, pictures, training  # noqa: E402
from lora_demo.comparison import Comparison, Routing  # noqa: E402
from lora_demo.options import parse  # noqa: E402
from lora_demo.training import Run  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from pipelines import tiny_pipeline  # noqa: E402
from rigs import HOPPER, Rig, on  # noqa: E402
from whole_models import pretrained  # noqa: E402

SMALL = ["--size", "16", "--pretrain-steps", "2"]


def run(output, *options):
    common = ["--device", "cpu", "--steps", "3", "--batch-size", "2", "--output", str(output)]
    status = train_lora.main([*common, *map(str, options)])
    results = output / "training.json"
    return status, json.loads(results.read_text()) if results.exists() else None


@pytest.fixture(autouse=True)
def _skip_the_slow_parts(request, monkeypatch):
    """Drawing the chart and profiling a step's memory take seconds, and one test of each is enough."""
    if "default" not in request.node.name:
        monkeypatch.setattr(train_lora.report, "write_picture", lambda *_: None)
        monkeypatch.setattr(training, "peak_bytes", lambda step, device: step() or 0)


def save_picture(path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).save(path)
    return path


def has_trained_lora(unet):
    weights = [parameter for name, parameter in unet.named_parameters() if "lora_B" in name]
    return len(weights) == 4 * len(unet.attn_processors) and all(weight.any() for weight in weights)


def test_default_model_trains_through_fused_attention(tmp_path, capsys):
    status, results = run(tmp_path, *SMALL)
    assert status == 0
    assert results["calls"] == {"cpu": 20 * (2 + 3 + 2)}  # 20 layers; pretraining, the LoRA and the previews
    assert "the model made 140 " in capsys.readouterr().out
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
def test_a_pipeline_folder_and_own_pictures_give_a_lora_that_loads(xl, dtype, tmp_path, monkeypatch):
    torch.manual_seed(0)
    pipeline = tiny_pipeline(tmp_path / "model", xl)
    monkeypatch.setattr(models, "_DRAWING_STEPS", 2)
    options = ["--model", tmp_path / "model", "--images", save_picture(tmp_path / "a.jpg"), "--dtype", dtype]
    dreambooth = ["--train-text-encoder", "--class-prompt", "a dog", "--class-count", "2"]
    status, results = run(tmp_path / "out", *options, *dreambooth)
    assert status == 0
    layers = len(pipeline.unet.attn_processors) + (4 if xl else 2)
    assert results["calls"] == {"cpu": layers * (2 * 3 + 2)}  # two passes a step, and the previews
    assert sorted(file.name for file in (tmp_path / "out" / "class").iterdir()) == ["0.png", "1.png"]
    pipeline.load_lora_weights(tmp_path / "out" / "lora")
    assert has_trained_lora(pipeline.unet)
    for encoder in (pipeline.text_encoder, *([pipeline.text_encoder_2] if xl else [])):
        weights = [weight for name, weight in encoder.named_parameters() if "layers.0." in name and "lora_B" in name]
        assert [bool(weight.any()) for weight in weights] == [True] * 4


def test_a_second_run_keeps_the_first_ones_results(tmp_path):
    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    tiny_pipeline(tmp_path / "model", xl=False)
    out, names = tmp_path / "out", ("learned_embeds.safetensors", "learned_embeds_2.safetensors")
    for name in ("lora/pytorch_lora_weights.safetensors", "unet/config.json", "training.json"):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("{}")
    before = files(out)
    assert run(out, "--model", tmp_path / "model")[0] == 0
    assert files(out / "earlier-1") == before
    assert load_file(out / "lora" / "pytorch_lora_weights.safetensors")
    for name in names:
        (out / name).write_text(name)
    assert invert(tmp_path, "out") == 0
    assert files(out / "earlier-2") == {Path(name): name.encode() for name in names}
    assert {path.name for path in out.iterdir()} == {"earlier-1", "earlier-2", "lora", "training.json", names[0]}


def test_a_run_that_fails_late_keeps_its_weights_apart(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError("No space left on device")

    tiny_pipeline(tmp_path / "model", xl=False)
    (tmp_path / "lora").write_text("earlier")
    monkeypatch.setattr(train_lora.report, "write_json", full)
    assert run(tmp_path, "--model", tmp_path / "model") == (2, None)
    assert (tmp_path / "lora").read_text() == "earlier"
    assert load_file(tmp_path / "unfinished-1" / "lora" / "pytorch_lora_weights.safetensors")
    assert "unfinished-1.\nerror: No space left" in capsys.readouterr().err


def test_a_full_disk_is_refused_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=5 << 20))
    assert run(tmp_path, *SMALL) == (2, None)
    assert "has 5 MiB free" in capsys.readouterr().err
    assert not anyattn.stats() and not list(tmp_path.iterdir())


def test_the_prior_loss_is_weighted(tmp_path):
    tiny_pipeline(tmp_path / "model", xl=False)
    model = models.PipelineModel(str(tmp_path / "model"), torch.device("cpu"))
    data, prior = (training.make_dataset(model, pictures.shipped({it: it}, 16)) for it in ("coins.png", "text.png"))
    recipes = (training.Recipe(1, 1, 0.0, torch.float32, 0, None, *it) for it in ((None, 1), (prior, 1), (prior, 3)))
    plain, once, thrice = (training.train(model, data, recipe, iter).first_gradient for recipe in recipes)
    assert (once - plain).norm() > 0.1 * plain.norm()
    torch.testing.assert_close(thrice - plain, 3 * (once - plain))


def invert(tmp_path, output, *options):
    given = ["--model", tmp_path / "model", "--images", save_picture(tmp_path / "a.jpg"), "--output", tmp_path / output]
    return textual_inversion.main([*map(str, given), "--device", "cpu", "--steps", "3", "--like", "d", *options])


@pytest.mark.parametrize(("xl", "dtype"), [(False, "float32"), (True, "bfloat16")], ids=["sd", "sdxl"])
def test_textual_inversion_learns_float16_vectors_that_sampling_loads(xl, dtype, tmp_path, monkeypatch, capsys):
    pipeline = tiny_pipeline(tmp_path / "model", xl)
    options = "--dtype", dtype, "--embedding-dtype", "float16", "--vectors", "2"
    assert invert(tmp_path, "ours", *options) == 0
    assert anyattn.stats() == {("cpu", "exact"): 3 * (len(pipeline.unet.attn_processors) + (4 if xl else 2))}
    monkeypatch.setattr(textual_inversion, "switch", contextlib.nullcontext)
    assert invert(tmp_path, "theirs", *options) == 0
    ours, theirs = (load_file(tmp_path / it / "learned_embeds.safetensors")["<new>"] for it in ("ours", "theirs"))
    start = pipeline.text_encoder.get_input_embeddings().weight[pipeline.tokenizer("d").input_ids[1]]
    assert (ours.dtype, ours.shape) == (torch.float16, (2, 16))
    assert (ours - start).norm(dim=1).min() > 1e-3
    assert (ours - theirs).norm() < (0.01 if dtype == "float32" else 0.5) * (theirs - start).norm()

    given = ["--model", tmp_path / "model", "--embedding", tmp_path / "ours", "--output", tmp_path]
    assert sample.main([*map(str, given), "--device", "cpu", "--steps", "2", "--prompt", "a <new>"]) == 0
    above, below = np.split(np.asarray(Image.open(tmp_path / "samples.png"), int), 2)
    assert abs(above - below).max() <= 1
    assert sample.main([*map(str, given), "--device", "cpu"]) == 2
    assert "needs a --prompt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--token", "d"], "does not know"), (["--prompt", "a dog"], "has neither"), (["--vectors", "0"], "at least 1")],
)
def test_textual_inversion_names_bad_input(options, message, tmp_path, capsys):
    tiny_pipeline(tmp_path / "model", xl=False)
    assert invert(tmp_path, "out", *options) == 2
    assert message in capsys.readouterr().err


@on(Rig("cpu", "cpu", torch.bfloat16), HOPPER)
def test_the_three_examples_work_together(rig, tmp_path, monkeypatch):
    tiny_pipeline(tmp_path / "model", xl=False)
    monkeypatch.setattr(models, "_DRAWING_STEPS", 2)
    model, device = ["--model", str(tmp_path / "model")], ["--device", rig.device, "--dtype", "bfloat16"]
    dreambooth = ["--train-text-encoder", "--class-prompt", "a dog", "--class-count", "1"]
    assert run(tmp_path / "out", *model, *device, *dreambooth)[0] == 0
    assert invert(tmp_path, "out", *device) == 0
    trained = ["--lora", str(tmp_path / "out" / "lora"), "--embedding", str(tmp_path / "out")]
    assert (
        sample.main([*model, *device, *trained, "--prompt", "a <new>", "--steps", "2", "--output", str(tmp_path)]) == 0
    )
    assert set(anyattn.stats()) == {(rig.backend, "exact")}
    above, below = np.split(np.asarray(Image.open(tmp_path / "samples.png"), int), 2)
    assert abs(above - below).mean() < 0.25 * above.std()


def test_sampling_a_pretrained_model_gives_pytorchs_picture(tmp_path):
    pretrained(diffusers.DiffusionPipeline.download, "google/ddpm-cifar10-32")
    assert sample.main(["--device", "cpu", "--steps", "5", "--output", str(tmp_path)]) == 0
    above, below = np.split(np.asarray(Image.open(tmp_path / "samples.png"), int), 2)
    assert abs(above - below).max() <= 1
    assert above.std() > 5
    assert anyattn.stats() == {("cpu", "exact"): 6 * 5}


def test_float16_survives_a_first_step_that_overflows(tmp_path, monkeypatch):
    tiny_pipeline(tmp_path / "model", xl=False)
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
    def attend(query, key, value, **options):
        return anyattn.attention(query, key, value * 0.5 + value.detach() * 0.5, **options)

    def enable_with_a_fault():
        return mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attend)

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
        (["--seed", "9" * 23], "--seed is"),
        (["--size", "800000"], "at most 4,096"),
        (["--learning-rate", "1e300"], "--learning-rate is"),
        (["--output", "flux/model_index.json/out"], "cannot write"),
        (["--train-text-encoder"], "needs --model"),
        (["--class-images", "flux"], "needs --class-prompt"),
        (["--class-prompt", "a dog"], "needs --class-images"),
        (["--class-prompt", "a dog", "--class-images", "missing"], "--class-images: missing does not exist"),
        (["--device", "cuda:99"], "this machine has cpu"),
    ],
)
def test_bad_input_names_the_cause(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flux").mkdir()
    (tmp_path / "flux" / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    assert run(tmp_path / "out", *options) == (2, None)
    assert message in capsys.readouterr().err
