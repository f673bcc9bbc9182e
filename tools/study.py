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

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from lora_demo import InputError
from lora_demo.options import check_ranges, launch
from lora_demo.outputs import results_in
from training_study import report
from training_study.data import Photographs
from training_study.training import MODES, Run, Settings, choose_backend, train


def main(argv: list[str] | None = None) -> int:
    return launch(lambda: parse(argv), run_study)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("study"), help="a folder (default: %(default)s)")
    devices = ("cuda", "cpu") if torch.cuda.is_available() else ("cpu",)
    parser.add_argument("--device", choices=devices, default=devices[0])
    for field in fields(Settings):
        text = f"{field.metadata['help']} (default: %(default)s)"
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default, help=text)
    arguments = parser.parse_args(argv)
    check_ranges(arguments, {field.name: (1, field.metadata["most"]) for field in fields(Settings)})
    arguments.device = torch.device(arguments.device)
    return arguments


def run_study(arguments: argparse.Namespace) -> int:
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    try:
        backend = choose_backend(settings, arguments.device)
    except NotImplementedError as error:
        raise InputError(error) from None
    with results_in(arguments.output) as folder:
        photographs = Photographs(settings.side, arguments.device)
        runs: list[Run] = []
        for seed, mode in itertools.product(range(settings.seeds), MODES):
            run = train(mode, seed, backend, photographs, settings)
            print(f"seed {seed}, {mode}: loss {run.final_loss:.5f} in {run.seconds:.1f} s, {run.calls}", flush=True)
            runs.append(run)
            report.write_json(folder / "study.json", runs, settings, arguments.device)
        report.print_summary(runs)
        report.write_curves(folder / "curves.png", runs)
        report.write_samples(folder / "samples.png", runs, photographs.held_out(settings.held_out).pictures)
    return 0


if __name__ == "__main__":
    sys.exit(main())
