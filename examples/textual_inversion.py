"""Teaches a Stable Diffusion 1, 2 or XL model a new word from a few pictures, through anyattn.

    python examples/textual_inversion.py --model path/to/pipeline --images my_photos --token "<my-dog>" --like dog

Only the word's vectors are trained. Their gradient passes through the UNet's attention and then the text encoder's.
The exit status is 2 for bad input.
"""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lora_demo import InputError, pictures
from lora_demo.comparison import describe_calls
from lora_demo.models import PipelineModel
from lora_demo.options import DTYPES, complete, launch, make_parser
from lora_demo.outputs import results_in
from lora_demo.report import console, progress
from lora_demo.training import Recipe, make_dataset, narrow_frozen_weights, train
from safetensors.torch import save_file
from torch import Tensor, nn

import anyattn
from anyattn.integrations.diffusers import switch


class NewWord(nn.Module):
    """A frozen table of token vectors, with trainable ones behind its last."""

    def __init__(self, table: nn.Embedding, first_id: int, start: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.first_id, self.dtype = table, first_id, dtype
        self.vectors = nn.Parameter(start.float())  # Adam's small updates would be lost in 16 bits

    def forward(self, ids: Tensor) -> Tensor:
        # The model sees the vectors as they will be saved, and their gradient is not rounded.
        vectors = self.vectors + (self.vectors.to(self.dtype) - self.vectors).detach()
        is_new = ids >= self.first_id
        known = self.table(ids.masked_fill(is_new, 0))
        return torch.where(is_new[..., None], vectors[(ids - self.first_id).clamp(min=0)].to(known.dtype), known)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, help="hub name or folder of a Stable Diffusion 1, 2 or XL pipeline")
    add("--images", required=True, nargs="+", type=Path, metavar="PATH", help="your pictures, or folders of them")
    add("--token", default="<new>", help="the new word (default: %(default)s)")
    add("--like", default="object", help="known words that it starts from (default: %(default)s)")
    add("--vectors", type=int, default=1, help="that the word takes (default: %(default)s)")
    add("--embedding-dtype", choices=DTYPES, default="float32", help="of those vectors, whatever the model's --dtype")
    add("--prompt", default="a photo of {}", help="caption of pictures with no .txt file; {} stands for the word")
    add("--steps", type=int, default=2000, help="default: %(default)s")
    add("--learning-rate", type=float, default=2e-3, help="default: %(default)s")
    parser.set_defaults(batch_size=1)
    return launch(lambda: complete(parser.parse_args(argv)), run)


def run(options: Namespace) -> int:
    files, _ = pictures.find(options.images, options.output)
    with results_in(options.output, "learned_embeds_2.safetensors") as folder:
        names = []
        for suffix, word in learn(files, options).items():
            names.append(f"learned_embeds{suffix}.safetensors")
            save_file({options.token: word.vectors.detach().to("cpu", word.dtype)}, folder / names[-1])
    console.print(f"Wrote {' and '.join(str(options.output / name) for name in names)}.")
    return 0


def learn(files: list[Path], options: Namespace) -> dict[str, NewWord]:
    """The word in each text encoder, by the suffix of that one's name."""
    model = PipelineModel(options.model, options.device)
    model.trains_text = True
    photos = pictures.read(files, options.size or model.native_size, options.prompt)
    captions = [caption.replace("{}", options.token) for caption in photos.captions]
    for file, caption in zip(files, captions, strict=True):
        if options.token not in caption:
            raise InputError(f"the caption of {file} has neither {{}} nor {options.token}: {caption!r}")
    for network in model.networks.values():
        network.requires_grad_(False).to(options.device)
    words = {name.removeprefix("text_encoder"): add_word(model.pipeline, name, options) for name in model.text_encoders}
    data = make_dataset(model, pictures.Pictures(photos.pixels, captions))
    narrow_frozen_weights(model, options.dtype)

    anyattn.stats(reset=True)
    recipe = Recipe(options.steps, options.batch_size, options.learning_rate, options.dtype, options.seed)
    with switch(model.pipeline):  # the UNet and the text encoders
        result = train(model, data, recipe, progress(f"Learning {options.token}"))
    console.print(
        f"A step took {result.step_seconds * 1e3:.0f} ms. Attention calls: {describe_calls(anyattn.stats())}."
    )
    return words


def add_word(pipeline: Any, name: str, options: Namespace) -> NewWord:
    encoder, tokenizer = getattr(pipeline, name), getattr(pipeline, name.replace("text_encoder", "tokenizer"))
    like = tokenizer.encode(options.like, add_special_tokens=False)
    if not like:
        raise InputError("--like is empty")
    if options.token.split() != [options.token] or len(tokenizer.tokenize(options.token)) < 2:
        raise InputError(
            f"--token should be one word that the model does not know, such as <my-dog>, not {options.token!r}"
        )
    # diffusers writes a word of several vectors out as these tokens.
    first_id = len(tokenizer)
    tokenizer.add_tokens([options.token, *(f"{options.token}_{index}" for index in range(1, options.vectors))])
    table = encoder.get_input_embeddings()
    start = table.weight[[like[index % len(like)] for index in range(options.vectors)]]
    word = NewWord(table, first_id, start, getattr(torch, options.embedding_dtype))
    encoder.set_input_embeddings(word)
    return word


if __name__ == "__main__":
    sys.exit(main())
