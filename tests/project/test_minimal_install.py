"""The engine's commands, and the GPU report, on a machine that has only the engine's packages."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import psutil
import pytest

from mtp_jax.tools.plan.cards import CARDS
from testkit import ROOT
from testkit.deployments import NEXT

BLOCKED = [
    *("pydantic", "pydantic_core", "fastapi", "starlette", "uvicorn", "prometheus_client", "httpx"),
    *("huggingface_hub", "orbax", "matplotlib", "pyarrow", "ray", "torch", "transformers"),
    *("llguidance", "mtp_serve"),
]


@pytest.fixture
def python(tmp_path):
    """Runs Python with those imports blocked, in every process that it starts too."""
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({BLOCKED!r}))\n"
    (tmp_path / "sitecustomize.py").write_text(blocker)

    def call(*arguments):
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        settings = os.environ | {"PYTHONPATH": path}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=settings, capture_output=True, text=True, check=False)

    return call


@pytest.mark.slow
def test_generate_and_the_help_need_none_of_them(python):
    flags = "--temperature", 0, "--max-tokens", 8, "--num-speculative-tokens", 2
    done = python("-m", "mtp_jax", "generate", "Close the file.", *flags)
    assert (done.returncode, "tokens per step" in done.stderr) == (0, True), done.stderr
    done = python("-m", "mtp_jax", "--help")
    assert (done.returncode, "sweep" in done.stdout) == (0, True), done.stderr


def test_a_command_that_needs_one_names_it(python):
    done = python("-m", "mtp_jax", "sweep", "http://127.0.0.1:1")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "`sweep` needs the Python package" in done.stderr


@pytest.mark.slow
def test_the_report_runs_doctor_and_bench_in_stages(python, tmp_path):
    folder = tmp_path / "report"
    script = ROOT / "scripts" / "gpu_report.py", folder, "--small", "--stages"
    for stage in ("doctor", "80b-one"):
        done = python(*script, stage)
        assert done.returncode == 0, done.stdout + done.stderr
    doctor, bench = json.loads((folder / "report.json").read_text())["stages"].values()
    assert [result["check"] for result in doctor["figures"]["results"]] == ["promise"] * 2
    rows = [(row["work"], row["batch"], row["k"]) for row in bench["figures"]["rows"]]
    assert rows == [("prefill", 1, 0), ("decode", 1, 0), ("decode", 1, 3)]
    (profile,) = bench["figures"]["profiles"]
    scopes = {row["scope"] for row in profile["kernels"] if row["microseconds"] > 0}
    assert scopes >= {"draft/sample", "verify/deltanet/delta_step", "commit/delta_keep"}
    page = (folder / "report.md").read_text()
    assert page.count("It passed after") == 2
    assert "verify/mlp/mixture" in page
    assert 2 <= profile["experts_read"] <= 8
    assert "distinct experts in each layer, and the roofline assumes 5.5" in page


def test_a_stage_that_takes_too_long_is_stopped_and_the_next_runs(python, tmp_path):
    flags = "--small", "--seconds", 0.2, "--stages", "doctor", "80b-one"
    assert python(ROOT / "scripts" / "gpu_report.py", tmp_path, *flags).returncode == 1
    assert (tmp_path / "report.md").read_text().count("was stopped at its time limit") == 2


def test_no_stage_starts_once_the_whole_runs_time_is_up(python, tmp_path):
    flags = "--small", "--minutes", 0.005, "--stages", "doctor", "generate"
    done = python(ROOT / "scripts" / "gpu_report.py", tmp_path, *flags)
    assert (done.returncode, "add --stages generate" in done.stdout) == (1, True)
    assert list(json.loads((tmp_path / "report.json").read_text())["stages"]) == ["doctor"]


def test_a_killed_report_keeps_what_it_had_and_leaves_no_process(tmp_path):
    """The stand-in for mtp-jax starts a worker, as `doctor` does, and both would run for long."""
    script = shutil.copytree(ROOT / "scripts", tmp_path / "scripts") / "gpu_report.py"
    (tmp_path / "mtp_jax.py").write_text(
        "import os, sys\nopen(sys.argv[-1], 'w').write('[1]')\n"
        "os.system('echo the first line; sleep 60')"
    )
    command = [sys.executable, script, tmp_path / "report", "--stages", "doctor"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as report:
        assert any(line == "the first line\n" for line in report.stdout)
        children = psutil.Process(report.pid).children(recursive=True)
        report.kill()
    _, alive = psutil.wait_procs(children, timeout=5)
    assert len(children) >= 3
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []
    (stage,) = json.loads((tmp_path / "report" / "report.json").read_text())["stages"].values()
    assert stage["outcome"] == "was interrupted"
    assert (stage["output"], stage["figures"]) == (["the first line"], [1])


@pytest.mark.parametrize(
    ("card", "devices", "quant"),
    [("h100", 1, "compressed-tensors"), ("h100", 2, "fp8"), ("h200", 1, "fp8")],
)
def test_the_reports_80b_fits_the_cards(run, card, devices, quant):
    command_of = runpy.run_path(str(ROOT / "scripts" / "gpu_report.py"))["command_of"]
    command_of.__globals__["card_mebibytes"] = lambda: CARDS[card].memory >> 20
    command = command_of("80b-many", False, devices, True)
    flags = command[2 : command.index("--batch-sizes")]
    flags[flags.index("--model") + 1] = NEXT
    assert f'"quant_method": "{quant}"' in flags[flags.index("--hf-overrides") + 1]
    assert run("plan", "--gpu", card, *flags)[0] == 0


@pytest.mark.parametrize("text", ["{", "[]", '{"stages": 1}', '{"stages": {"doctor": {}}}'])
def test_the_report_does_not_write_over_another_file(python, tmp_path, text):
    (tmp_path / "report.json").write_text(text)
    done = python(ROOT / "scripts" / "gpu_report.py", tmp_path, "--small", "--seconds", 0.2)
    assert (done.returncode, "is not a report" in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "report.json").read_text() == text
