#!/usr/bin/env python3
"""Make a report on a GPU: `doctor`, `bench` and a profile of two models, and better tile sizes.

The weights are random, so it downloads nothing. Every stage is a process of its own, and is stopped
before it has taken ten minutes. The report is saved after each stage, and a later run adds to it.
See docs/gpus.md.
"""

import argparse
import datetime
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MODELS = {
    "80b": "tests/published/Qwen3-Next-80B-A3B-Instruct",
    "27b": "tests/published/Qwen3.6-27B",
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
BATCHES = {"one": 1, "many": 64}
DRAFTS = (0, 3)
MAX_MODEL_LEN = 16384
# With these sizes, a small stage reuses the programs that `doctor` has compiled.
DOCTORS_POOL = "--max-model-len 512 --num-gpu-blocks-override 144 --prefix-cache-memory-bytes 128M"
STAGES = ["doctor", *(f"{model}-{batch}" for model in MODELS for batch in BATCHES), "tune"]
STAGE_FIELDS = {"about": dict, "command": str, "outcome": str, "seconds": int, "output": list}


def command_of(stage: str, small: bool) -> list[str]:
    """Return a stage's arguments for `mtp-jax`. A `small` stage uses the demo, for a CPU."""
    if stage == "doctor":
        sizes = "--max-num-seqs 1 --num-speculative-tokens 3 --max-num-batched-tokens 64"
        return ["doctor", "--only", "promise", *sizes.split()] if small else ["doctor"]
    if stage == "tune":
        return ["doctor", "--only", "tune"]
    model, batch = stage.split("-")
    if small:
        rows = min(BATCHES[batch], 2)
        engine = f"--max-num-seqs {rows} --max-num-batched-tokens 64 {DOCTORS_POOL}".split()
        work = f"--batch-sizes {rows} --prefill-tokens 64 --context 32 --steps 8"
    else:
        engine = ["--model", MODELS[model], "--hf-overrides", json.dumps(FP8)]
        engine += f"--max-num-seqs {BATCHES['many']} --max-model-len {MAX_MODEL_LEN}".split()
        engine += ["--kernels", "pallas"]  # This skips the start-up check, which `doctor` has run.
        work = f"--batch-sizes {BATCHES[batch]} --prefill-tokens 8192 --context 1024 --steps 64"
    drafts = ["-k", ",".join(map(str, DRAFTS)), "--simulate-acceptance", "0.75"]
    return ["bench", "--random-weights", *engine, *work.split(), *drafts, "--profile"]


def run_stage(arguments: list[str], seconds: float) -> dict[str, Any]:
    """Run `mtp-jax` and echo its output. If it is stopped, keep the figures that it had saved."""
    began = time.monotonic()
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "mtp_jax", *arguments, "--json", str(figures)],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="backslashreplace",
            start_new_session=True,
        )
        timer = threading.Timer(seconds, stop, [process])
        timer.start()
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                lines.append(line.rstrip())
            code = process.wait()
        finally:
            timer.cancel()
            stop(process)
        saved = json.loads(figures.read_text() or "null") if figures.exists() else None
    taken = time.monotonic() - began
    if code == 0:
        outcome = "passed"
    elif taken >= seconds:
        outcome = "was stopped at its time limit"
    else:
        outcome = f"failed with exit code {code}"
    return {
        "command": shlex.join(["mtp-jax", *arguments]),
        "outcome": outcome,
        "seconds": round(taken),
        "output": lines,
        "figures": saved,
    }


def stop(process: subprocess.Popen) -> None:
    """Kill the process with its children, which would otherwise keep the GPU's memory."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def about_this_run() -> dict[str, str]:
    def output_of(*command: str) -> str:
        try:
            return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError):
            return "unknown"

    query = "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
    return {
        "date": datetime.date.today().isoformat(),
        "commit": output_of("git", "describe", "--always", "--dirty").strip(),
        "card": "; ".join(output_of("nvidia-smi", *query).splitlines()),
        "host": f"{os.cpu_count()} cores, Python {platform.python_version()}",
    }


def as_markdown(stages: dict[str, Any]) -> str:
    lines = ["# mtp-jax GPU report", "", "The weights are random, and acceptance is simulated."]
    for name, stage in stages.items():
        facts = ", ".join(f"{key}: {value}" for key, value in stage["about"].items())
        lines += ["", f"## {name}", "", f"It {stage['outcome']} after {stage['seconds']} seconds."]
        # Markdown shows indented lines literally, whatever they contain.
        shown = [facts, f"$ {stage['command']}", *stage["output"]]
        lines += ["", *(f"    {line}".rstrip() for line in shown)]
    return "\n".join(lines) + "\n"


def read_stages(file: Path) -> dict[str, Any] | None:
    """Return the stages of an earlier report, or None if the file is not such a report."""
    try:
        report = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        return None
    stages = report.get("stages") if isinstance(report, dict) else None
    if not isinstance(stages, dict):
        return None
    for stage in stages.values():
        if not isinstance(stage, dict):
            return None
        if not all(isinstance(stage.get(key), kind) for key, kind in STAGE_FIELDS.items()):
            return None
    return stages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="where report.md and report.json go")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit of each stage")
    parser.add_argument("--tensor-parallel-size", type=int, help="the GPUs that share a model")
    parser.add_argument("--small", action="store_true", help="try this script itself, on a CPU")
    options = parser.parse_args()
    file = options.folder / "report.json"
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        stages = read_stages(file) if file.exists() else {}
    except OSError as error:
        parser.error(f"{options.folder} cannot be used ({error}); name another folder")
    if stages is None:
        parser.error(f"{file} is not a report of this script; name another folder")

    for stage in options.stages:
        arguments = command_of(stage, options.small)
        if options.tensor_parallel_size is not None:
            arguments += ["--tensor-parallel-size", str(options.tensor_parallel_size)]
        print(f"== {stage}: {shlex.join(['mtp-jax', *arguments])}", flush=True)
        stages[stage] = {"about": about_this_run()} | run_stage(arguments, options.seconds)
        file.write_text(json.dumps({"stages": stages}, indent=2) + "\n")
        (options.folder / "report.md").write_text(as_markdown(stages), encoding="utf-8")
        print(f"== {stage} {stages[stage]['outcome']}", flush=True)
    print(f"The report is {options.folder / 'report.md'}")
    return int(any(stages[stage]["outcome"] != "passed" for stage in options.stages))


if __name__ == "__main__":
    sys.exit(main())
