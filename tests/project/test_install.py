"""Installed outside the checkout, it works with the newest dependencies and with the oldest."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from mtp_jax.engine.kernel_selection import PALLAS_JAX
from testkit import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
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


@pytest.fixture
def wheel(tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (file,) = tmp_path.glob("mtp_jax-*-py3-none-any.whl")
    return file


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    return tmp_path / "venv"


def install(venv, *arguments):
    pip("--python", venv / "bin" / "python", "install", "--no-compile", *arguments)


def generated(venv, **settings):
    """The command's answer, with no network and without torch."""
    (venv / "sitecustomize.py").write_text(RESTRICTIONS)
    settings = os.environ | settings | {"PYTHONPATH": str(venv)}
    arguments = [venv / "bin" / "mtp-jax", "generate", "Close the file.", "--seed", "1"]
    done = subprocess.run(arguments, cwd=venv, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, figures, acceptance = done.stderr.splitlines()  # A warning would be a fourth line.
    assert "tokens per step" in figures
    assert "acceptance" in acceptance
    assert done.stdout.strip()
    return done.stdout


@pytest.mark.slow
def test_from_a_wheel_and_from_a_git_url(wheel, venv):
    names = zipfile.ZipFile(wheel).namelist()
    top_level = {Path(name).parts[0] for name in names}
    assert {x for x in top_level if not x.endswith(".dist-info")} == {"mtp_jax", "mtp_serve"}
    assert "mtp_jax/oracle/report/page.html" in names
    assert not set(source_files()).difference(names)

    # Python does not read the .pth files in a folder that a .pth file adds, so this brings in the
    # dependencies and not the editable install of the checkout.
    (site_packages,) = venv.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    answers = []
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        install(venv, "--no-deps", "--ignore-installed", source)
        # As many devices as in this process, to share compiled programs.
        answers.append(generated(venv, JAX_NUM_CPU_DEVICES="8"))
        pip("--python", venv / "bin" / "python", "uninstall", "--yes", "mtp-jax")
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.skipif(sys.version_info < (3, 13), reason="it is for the newest Python")
def test_the_wheel_generates_with_whatever_pip_chooses(wheel, venv):
    install(venv, wheel)
    generated(venv, XDG_CACHE_HOME=str(venv))
    assert any((venv / "mtp-jax").glob("jit_decode*"))
    assert not list(venv.glob("lib/python*/site-packages/torch"))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="it is for the oldest Python")
def test_the_server_answers_with_the_lowest_versions_that_are_declared(wheel, venv):
    install(
        venv,
        wheel,
        *(line.replace(">=", "==", 1) for line in PROJECT["dependencies"] if ";" not in line),
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} --max-num-seqs 1 --max-num-batched-tokens 64 --num-speculative-tokens 0"
    chat = [{"role": "user", "content": "Close the file."}]
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}}
    with (
        subprocess.Popen([venv / "bin" / "mtp-jax", "serve", *flags.split()], cwd=venv) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):

        def post(route, **body):
            return client.post(f"/v1/{route}", json={"model": "demo"} | body).raise_for_status()

        try:
            wait_until_ready(server, client)
            reply = post("chat/completions", messages=chat, response_format=schema).json()
            assert json.loads(reply["choices"][0]["message"]["content"]) in (True, False)
            assert "message_stop" in post("messages", messages=chat, max_tokens=4, stream=True).text
            assert post("responses", input=chat, max_output_tokens=16).json()["output"]
            assert "generation_tokens_total" in client.get("/metrics").text
        finally:
            server.kill()


def wait_until_ready(server, client):
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.5)
    pytest.fail("the server did not start")


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_each_python_allows_one_jax_and_one_flax_and_a_gpu_only_the_jax_of_the_kernels(python):
    def allowed(lines, name):
        (version,) = (
            str(one.specifier)
            for one in map(Requirement, lines)
            if one.name == name
            if not one.marker or one.marker.evaluate({"python_version": python})
        )
        return version

    jax, flax = (allowed(PROJECT["dependencies"], name) for name in ("jax", "flax"))
    assert (jax, flax) == (
        ("==0.10.2", "==0.12.8") if python == "3.11" else ("==0.11.2", "==0.12.12")
    )
    for extra in ("cuda12", "cuda13", "deviceless"):
        assert allowed(PROJECT["optional-dependencies"][extra], "jax") == f"=={PALLAS_JAX}"
