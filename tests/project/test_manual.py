"""The manual is true of the code: its samples run, its commands parse, its links resolve and its quotations exist."""

import argparse
import contextlib
import dataclasses
import importlib
import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anyattn
import anyattn.compat
from anyattn._measure.models.architectures import ARCHITECTURES
from anyattn.cli import main
from anyattn.cli.bench import command as bench
from anyattn.cli.bench.models import command as bench_models
from manual import FENCE, PAGES, PYTHON, ROOT, blocks, check_reference, read, run_samples

# These pages need several ranks or another environment. Every other page with a Python block is run here.
OTHER_RUNNERS = {
    "docs/distributed.md": "distributed/ranks_diffusers.py",
    "docs/mindspore.md": "mindspore/test_mindspore.py",
}
SELF_CONTAINED = ("README.md", "docs/measuring.md")
SUBMODULES = (
    "compat",
    "distributed",
    "integrations.comfyui",
    "integrations.diffusers",
    "integrations.transformers",
    "sparse",
)
FOREIGN_MESSAGES = ("Cannot re-initialize CUDA in forked subprocess",)


def prose(text):
    return FENCE.sub("", text)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_the_tests(page):
    assert not re.search(r"```|~~~", prose(read(page))), "a fence is not of the form that the tests find"
    for language, code, _ in blocks(page):
        assert language in (*PYTHON, "sh", "console", "cpp", "cmake", "text", "")
        if language in ("text", ""):
            assert not re.search(r"^(import|from|>>>|anyattn) |= anyattn\.", code, re.MULTILINE), "name its language"
    if page in OTHER_RUNNERS:
        assert f'run_samples("{page}"' in (ROOT / "tests" / OTHER_RUNNERS[page]).read_text()


def small_model(name):
    pytest.importorskip("diffusers")
    architecture = dataclasses.replace(ARCHITECTURES[name].shrunk(), pixels=64, text_tokens=8)
    return architecture.build("cpu", torch.float32), architecture.inputs("cpu", torch.float32)


def given_in_switching():
    unet, inputs = small_model("sd15-512")
    return dict(zip(("unet", "latents", "timesteps", "text"), (unet, *inputs.values()), strict=True))


def given_in_models():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained("google-t5/t5-small")  # a folder goes before the hub
    transformer, inputs = small_model("flux")
    unused = dict.fromkeys(("scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipeline = importlib.import_module("diffusers").FluxPipeline(transformer=transformer, **unused)
    return {"pipeline": pipeline, "transformer": transformer, "inputs": inputs}


def given_in_precision():
    return {"model": torch.nn.TransformerEncoderLayer(32, 2, 32, dropout=0), "pictures": torch.randn(20, 1, 32)}


# What a page's samples take for granted, beyond a query, a key, a value and a mask.
GIVEN = {
    "docs/switching.md": given_in_switching,
    "docs/keeping.md": given_in_switching,
    "docs/models.md": given_in_models,
    "docs/fusing.md": lambda: dict(zip(("transformer", "inputs"), small_model("flux"), strict=True)),
    "docs/precision.md": given_in_precision,
}


@contextlib.contextmanager
def switches_undone(monkeypatch):
    """Samples leave things switched for the whole process."""
    provide = anyattn.compat.provide
    with contextlib.ExitStack() as undo:
        undo.callback(anyattn.disable)
        monkeypatch.setattr(anyattn.compat, "provide", lambda *names: undo.enter_context(provide(*names)))
        if dispatch := sys.modules.get("diffusers.models.attention_dispatch"):
            registry = dispatch._AttentionBackendRegistry
            undo.callback(setattr, registry, "_active_backend", registry._active_backend)
        yield


@pytest.mark.filterwarnings("ignore:diffusers looks for attention packages")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, *PYTHON) and page not in OTHER_RUNNERS])
def test_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(zip(("query", "key", "value"), torch.randn(3, 2, 2, 48, 40), strict=True))
    names |= {"anyattn": anyattn, "torch": torch, "attn_mask": torch.rand(48) < 0.9, **GIVEN.get(page, dict)()}
    if page in SELF_CONTAINED:
        names = {}
    with switches_undone(monkeypatch):
        run_samples(page, names)
    assert {backend for backend, _ in anyattn.stats()} == {"cpu"}
    assert all(value.isfinite().all() for value in names.values() if torch.is_tensor(value))


CPP_PROGRAM = """
#include <anyattn/anyattn.hpp>
#include <cmath>
#include <vector>
int main() {
  const int64_t batch = 2, heads = 3, tokens = 20, size = batch * heads * tokens * 64;
  std::vector<float> inputs(4 * size), results(6 * size, NAN);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = std::sin(i);
  float *q = inputs.data(), *k = q + size, *v = k + size, *d_out = v + size, *out = results.data();
  float *d_q = out + size, *d_k = d_q + size, *d_v = d_k + size, *lse = d_v + size, *lse_residual = lse + size;
  SAMPLE
  for (int64_t i = 0; i < 4 * size; ++i) if (!std::isfinite(results[i])) return 1;
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="links as Linux does")
@pytest.mark.parametrize("sample", [it.code for page in PAGES for it in blocks(page, "cpp")], ids=lambda _: "cpp")
def test_cpp_samples_run(sample, tmp_path):
    program, library = tmp_path / "sample", Path(anyattn.__file__).with_name("libanyattn.so")
    build = [os.environ.get("CXX", "c++"), "-std=c++17", f"-I{ROOT / 'include'}", "-xc++", "-", "-xnone", library]
    build += [f"-Wl,-rpath,{library.parent}", "-o", program]
    subprocess.run(build, input=CPP_PROGRAM.replace("SAMPLE", sample), text=True, check=True)
    subprocess.run(program, check=True)


def test_cmake_samples_are_from_the_example_that_is_built():
    lines = {line for page in PAGES for block in blocks(page, "cmake") for line in block.code.splitlines()}
    assert lines and lines <= set((ROOT / "examples/cpp/CMakeLists.txt").read_text().splitlines())


def commands(*programs):
    """The shell blocks' commands that start one of these programs, without the variables set before them."""
    for page in PAGES:
        for language, code, _ in blocks(page, "sh", "console"):
            lines = re.findall(r"^\$ (.*)", code, re.MULTILINE) if language == "console" else [code]
            for line in re.split(r"\n|&&", "\n".join(lines).replace("\\\n", "")):
                words = list(itertools.dropwhile(re.compile(r"\w+=").match, shlex.split(line, comments=True)))
                if words and words[0] in programs:
                    yield pytest.param(words, id=" ".join(words))


class Parsed(BaseException):
    """Stops a program once it has read its arguments."""


@pytest.mark.parametrize("words", list(commands("anyattn", "python")))
def test_commands_parse(words, monkeypatch):
    def parse_and_stop(parser, arguments=None):
        raise Parsed(parse(parser, arguments))

    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Parsed) as stopped:
        if words[0] == "anyattn":
            main(words[1:])
        else:
            pytest.importorskip("diffusers")
            monkeypatch.setattr(sys, "argv", words[1:])
            monkeypatch.syspath_prepend((ROOT / words[1]).parent)
            runpy.run_path(str(ROOT / words[1]), run_name="__main__")
    if words[:2] == ["anyattn", "bench"]:  # the names of cases and models are looked up after parsing
        (arguments,) = stopped.value.args
        if bench_models.is_wanted(arguments):
            assert bench_models._plan(arguments, torch.device("cpu"))
        else:
            assert bench._cases(arguments, arguments.device != "cpu")


def test_make_targets_exist():
    rules = "".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("cmake/**/*.mk")))
    named = {name for page in PAGES for name in re.findall(r"(?:`|^)make ([\w-]+)(?:`| +#|$)", read(page), re.M)}
    assert named and named <= set(re.findall(r"^([\w-]+):", rules, re.MULTILINE))


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(read(page))):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    assert page == "README.md" or f"]({page})" in read("README.md"), "the README does not list this page"


def test_the_readme_quotes_the_figures_of_the_performance_page():
    speed, source = read("README.md").split("## Speed")[1].split("## ")[0], read("docs/performance.md")
    assert set(re.findall(r"\d\.\d\d\b", speed)) <= set(re.findall(r"\d\.\d\d\b", source))


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[1] == anyattn.__version__


def test_quoted_messages_are_in_the_source():
    files = [path for pattern in ("src/**/*.?pp", "python/anyattn/**/*.py") for path in ROOT.glob(pattern)]
    source = "".join(path.read_text(encoding="utf-8") for path in files).replace('\\"', '"')
    table = read("docs/troubleshooting.md").split("## Errors")[1].split("##")[0]
    quoted = {it for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for it in re.findall("`(.*?)`", cell)}
    assert quoted > set(FOREIGN_MESSAGES)
    for message in quoted - set(FOREIGN_MESSAGES):
        for part in message.split("…"):
            halves = ((f'{part[: space.end()]}"', f'"{part[space.end() :]}"') for space in re.finditer(" ", part))
            assert part in source or any(head in source and tail in source for head, tail in halves), message


@pytest.mark.parametrize("module", ["anyattn", *(f"anyattn.{name}" for name in SUBMODULES)])
def test_the_reference_is_complete(module):
    check_reference(pytest.importorskip(module))


def test_the_reference_of_benchmark_is_complete():
    check_reference(importlib.import_module("anyattn.benchmark"), "docs/measuring.md")
