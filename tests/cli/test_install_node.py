"""`anyattn install-node`."""

import runpy

import pytest

from anyattn.cli import main

LINE = "from anyattn.integrations.comfyui import *"


@pytest.fixture
def node(tmp_path):
    (tmp_path / "my ComfyUI ü" / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    return tmp_path / "my ComfyUI ü" / "ComfyUI" / "custom_nodes" / "anyattn_node.py"


@pytest.mark.parametrize("above", range(3))
@pytest.mark.parametrize("is_named", [False, True])
def test_the_file_gives_comfyui_the_node(node, above, is_named, monkeypatch):
    monkeypatch.chdir(node.parents[3 if is_named else above])
    assert main(["install-node", *[str(node.parents[above])] * is_named]) == 0
    assert list(runpy.run_path(str(node))["NODE_CLASS_MAPPINGS"]) == ["AnyAttn"]


@pytest.mark.parametrize(
    "text", [f"{LINE}\n".encode(), f'"{LINE}" \r\n'.encode(), f"{LINE}\r\n".encode("utf-16")], ids=["sh", "cmd", "ps5"]
)
def test_what_echo_wrote_is_repaired(node, text):
    node.write_bytes(text)
    assert main(["install-node", str(node.parent)]) == 0
    assert node.read_bytes() == f"{LINE}\n".encode()


def test_another_file_of_that_name_is_kept(node, capsys):
    node.write_text(f"{LINE}\nMINE = 1\n")
    assert main(["install-node", str(node.parent)]) == 2
    assert "holds something else" in capsys.readouterr().err and "MINE" in node.read_text()


def test_a_folder_without_comfyui_is_refused(tmp_path, capsys):
    assert main(["install-node", str(tmp_path)]) == 2
    assert f"no custom_nodes in {tmp_path}" in capsys.readouterr().err and not list(tmp_path.iterdir())
