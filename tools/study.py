"""Does 8-bit attention train as well as exact attention?

    python tools/study.py --output study

Trains one diffusion transformer from scratch on crops of photographs: with exact attention, with int8, and with no
gradient through attention, which is what an inference-only kernel does to a training run. Runs with the same seed share
their first weights, their batches and their noise. Held-out losses and samples always use exact attention, so that they
differ by the weights alone. Writes study.json, curves.png and samples.png.
"""

import argparse
import itertools
import sys
from dataclasses import fields
from pathlib import Path

import torch

from anyattn.cli.options import read_positive

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from training_study import report
from training_study.data import Photographs
from training_study.training import MODES, Run, Settings, prepare_kernels, train


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("study"), help="a folder (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    for field in fields(Settings):
        text = f"{field.metadata['help']} (default: %(default)s)"
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=read_positive, default=field.default, help=text)
    arguments = parser.parse_args(argv)
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    device = torch.device(arguments.device)
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        backend = prepare_kernels(settings, device)
    except (OSError, NotImplementedError) as error:
        parser.error(str(error))

    photographs = Photographs(settings.side, device)
    runs: list[Run] = []
    for seed, mode in itertools.product(range(settings.seeds), MODES):
        run = train(mode, seed, backend, photographs, settings)
        print(f"seed {seed}, {mode}: loss {run.final_loss:.5f} in {run.seconds:.1f} s, {run.calls}", flush=True)
        runs.append(run)
        report.write_json(arguments.output / "study.json", runs, settings, device)
    report.print_summary(runs)
    report.write_curves(arguments.output / "curves.png", runs)
    report.write_samples(arguments.output / "samples.png", runs, photographs.held_out(settings.held_out).pictures)


if __name__ == "__main__":
    main()
