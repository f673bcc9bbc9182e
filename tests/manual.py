"""The manual's pages and their code blocks. This needs no torch, as MindSpore's tests use it too."""

import doctest
import inspect
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.relative_to(ROOT).as_posix(): path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
PYTHON = ("python", "pycon")


class Block(NamedTuple):
    language: str
    code: str
    lines_before: int


def read(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, *languages):
    """Those in the given languages, or else all."""
    text = read(page)
    found = (Block(it[1], textwrap.dedent(it[2]), text.count("\n", 0, it.start(2))) for it in FENCE.finditer(text))
    return [block for block in found if not languages or block.language in languages]


def run_samples(page, names):
    """Runs a page's Python blocks in order, with `names` as their globals. Tracebacks give the page's lines."""
    samples, path = blocks(page, *PYTHON), str(PAGES[page])
    assert samples, f"{page} has no Python block"
    for language, code, lines_before in samples:
        if language == "python":
            exec(compile("\n" * lines_before + code, path, "exec"), names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page, path, lines_before)
            failed, attempted = doctest.DocTestRunner(verbose=False).run(session)
            assert attempted and not failed, f"the session on line {lines_before + 1} of {page} prints something else"
    return names


def check_reference(module, page="docs/python.md"):
    """The page must have each public name of the module, and each function's signature."""
    reference = re.sub(r"\s+", " ", read(page)).replace("( ", "(").replace(", )", ")").replace('"', "'")
    for member in module.__all__:
        entry, value = f"{module.__name__}.{member}", getattr(module, member)
        if inspect.isfunction(value):
            parameters = [it.replace(annotation=it.empty) for it in inspect.signature(value).parameters.values()]
            entry += str(inspect.Signature(parameters))
        assert entry in reference, f"{page} lacks {entry}"
