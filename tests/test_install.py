"""Installed outside the checkout, the command generates with no network and without torch."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RESTRICTIONS = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("the network was used", file=sys.stderr)
        raise OSError(event)
sys.addaudithook(refuse)
sys.modules["torch"] = None  # Importing it then fails, even if it is installed.
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def source_files():
    for folder, package in (ROOT, "mtp_jax"), (ROOT / "serve", "mtp_serve"):
        for file in (folder / package).rglob("*"):
            if file.suffix in (".py", ".h", ".cc", ".html", ".typed"):
                yield file.relative_to(folder).as_posix()


@pytest.mark.parametrize(
    "from_scratch",
    [
        pytest.param(False, marks=pytest.mark.slow, id="reusing dependencies and programs"),
        pytest.param(True, marks=pytest.mark.thorough, id="from scratch"),
    ],
)
def test_from_a_wheel_and_from_a_git_url(tmp_path, from_scratch):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("mtp_jax-*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    top_level = {Path(name).parts[0] for name in names}
    assert {x for x in top_level if not x.endswith(".dist-info")} == {"mtp_jax", "mtp_serve"}
    assert "mtp_jax/oracle/page.html" in names
    assert not set(source_files()).difference(names)

    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (tmp_path / "sitecustomize.py").write_text(RESTRICTIONS)
    settings = os.environ | {"PYTHONPATH": str(tmp_path)}
    install = ["--python", venv / "bin" / "python", "install"]
    if from_scratch:
        settings["XDG_CACHE_HOME"] = str(tmp_path)
    else:
        # Python does not read the .pth files in a folder that a .pth file adds, so this brings in
        # the dependencies and not the editable install of the checkout.
        (site_packages,) = venv.glob("lib/python*/site-packages")
        (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        install += ["--no-deps", "--ignore-installed", "--no-compile"]
        settings["JAX_NUM_CPU_DEVICES"] = "8"  # As in this process, to share compiled programs.

    answers = []
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        pip(*install, source)
        arguments = [venv / "bin" / "mtp-jax", "generate", "Close the file.", "--seed", "1"]
        done = subprocess.run(arguments, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        _, figures, acceptance = done.stderr.splitlines()  # A warning would be a fourth line.
        assert "tokens per step" in figures
        assert "acceptance" in acceptance
        answers.append(done.stdout)
        pip("--python", venv / "bin" / "python", "uninstall", "--yes", "mtp-jax")
    assert answers[0] == answers[1] != "\n"
    assert any(Path(settings["XDG_CACHE_HOME"], "mtp-jax").glob("jit_decode*"))
    assert not list(venv.rglob("site-packages/torch"))
