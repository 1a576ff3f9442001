"""Installed outside the checkout, the command generates with no network and without torch."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough
ROOT = Path(__file__).parents[1]
NO_NETWORK = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("the network was used", file=sys.stderr)
        raise OSError(event)
sys.addaudithook(refuse)
"""


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True)


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, command = (tmp_path / "venv" / "bin" / name for name in ("python", "mtp-jax"))
    pip(python, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("mtp_jax-*-py3-none-any.whl")
    installed = {Path(name).parts[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in installed if not name.endswith(".dist-info")} == {
        "mtp_jax",
        "mtp_serve",
    }
    assert "mtp_jax/oracle/page.html" in zipfile.ZipFile(wheel).namelist()
    (tmp_path / "sitecustomize.py").write_text(NO_NETWORK)
    settings = os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}

    answers = []
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        pip(python, "install", source)
        arguments = [command, "generate", "Close the file.", "--seed", "1"]
        done = subprocess.run(arguments, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        _, figures, acceptance = done.stderr.splitlines()  # And no warning.
        assert "tokens per step" in figures
        assert "acceptance" in acceptance
        answers.append(done.stdout)
        pip(python, "uninstall", "--yes", "mtp-jax")
    assert answers[0] == answers[1] != "\n"
    assert any((tmp_path / "mtp-jax").glob("jit_decode*"))
    assert not list((tmp_path / "venv").rglob("site-packages/torch"))
