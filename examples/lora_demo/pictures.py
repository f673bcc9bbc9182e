"""Reads pictures and their captions: the user's, or photographs that scikit-image ships."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lora_demo import InputError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")

# These files are inside the wheel. Most others in skimage.data are downloaded on first use.
COLOUR_PHOTOGRAPHS = {
    "astronaut.png": "an astronaut",
    "chelsea.png": "a tabby cat",
    "coffee.png": "a cup of coffee",
    "rocket.jpg": "a rocket on its launch pad",
    "motorcycle_left.png": "a red motorcycle",
    "hubble_deep_field.jpg": "distant galaxies",
    "ihc.png": "stained tissue under a microscope",
    "retina.jpg": "a retina",
}
GREY_PHOTOGRAPHS = {
    "camera.png": "a man with a camera",
    "coins.png": "old coins",
    "text.png": "handwritten formulas",
    "clock_motion.png": "a blurred clock",
}


@dataclass(frozen=True)
class Pictures:
    pixels: Tensor
    """uint8, (N, 3, size, size)."""
    captions: list[str]


def shipped(photographs: dict[str, str], size: int) -> Pictures:
    folder = Path(str(resources.files("skimage") / "data"))
    return Pictures(torch.stack([read_picture(folder / name, size) for name in photographs]), [*photographs.values()])


def find(paths: Iterable[Path], output: Path, option: str = "--images") -> tuple[list[Path], list[Path]]:
    """The pictures among `paths` and in their subfolders, and the other files, which are skipped."""
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            files += [file for file in sorted(path.rglob("*")) if _is_users_file(file, path, output)]
        elif path.exists():
            files.append(path)
        else:
            raise InputError(f"{option}: {path} does not exist")
    files = list(dict.fromkeys(files))
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    skipped = [file for file in files if file.suffix.lower() not in (*SUFFIXES, ".txt")]
    if not pictures:
        found = f"; found only files such as {files[0]}" if files else ""
        raise InputError(f"{option}: no picture ending in {', '.join(SUFFIXES)}{found}")
    return pictures, skipped


def read(files: list[Path], size: int, prompt: str) -> Pictures:
    pixels = torch.stack([read_picture(file, size) for file in files])
    return Pictures(pixels, [_read_caption(file) or prompt for file in files])


def read_picture(path: Path, size: int) -> Tensor:
    """The upright picture's central square, as uint8 (3, size, size)."""
    try:
        with Image.open(path) as image:
            rgb = _to_rgb(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the picture {path}: {error}") from None
    square = ImageOps.fit(rgb, (size, size), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def _is_users_file(file: Path, folder: Path, output: Path) -> bool:
    """Leaves out hidden files, such as the ._name.jpg that macOS adds, and what an earlier run wrote."""
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    ours = output.resolve() != folder.resolve() and folder.resolve() in output.resolve().parents
    return file.is_file() and not hidden and not (ours and output.resolve() in file.resolve().parents)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep greys at 255, which turns a 16-bit picture white.
        white = 1 if image.mode == "F" else 65535
        levels = np.asarray(image, dtype=np.float32)
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}; save it with 8 or 16 bits")
        image = Image.fromarray((levels * (255 / white)).round().astype(np.uint8))
    # Transparent pixels hold arbitrary colours, so they are shown over white, as a viewer would.
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _read_caption(picture: Path) -> str:
    """The text of name.txt beside name.jpg, as most trainers have it."""
    for file in (picture.with_suffix(".txt"), picture.with_suffix(".TXT")):
        if file.is_file():
            data = file.read_bytes()
            encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            try:
                return " ".join(data.decode(encoding).split())
            except UnicodeDecodeError:
                raise InputError(f"cannot read the caption {file}: save it as UTF-8") from None
    return ""
