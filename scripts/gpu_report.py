#!/usr/bin/env python3
"""Make a report on a GPU: `doctor`, one `generate`, `bench` with a profile, and better tile sizes.

It downloads nothing, as the large models' weights are random. Every stage is a process of its own,
which takes under ten minutes and never outlives this script. The whole run takes half an hour at
most. The report is saved after each line of output, and a later run adds to it. See docs/gpus.md.
"""

import argparse
import datetime
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MODELS = {
    "80b": "tests/published/Qwen3-Next-80B-A3B-Instruct",
    "27b": "tests/published/Qwen3.6-27B",
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_IN_GROUPS = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
_INT4 = {"quant_method": "compressed-tensors", "config_groups": {"all": _IN_GROUPS}}
INT4 = {"quantization_config": _INT4 | {"ignore": ["lm_head"]}}
FP8_80B_MEBIBYTES = 100_000  # On less GPU memory than this, such as one H100, the 80B is in int4.
BATCHES = {"one": 1, "many": 64}
DRAFTS = (0, 3)
MAX_MODEL_LEN = 16384
# With these sizes, a small stage reuses the programs that `doctor` has compiled.
DOCTORS_POOL = "--max-model-len 512 --num-gpu-blocks-override 144 --prefix-cache-memory-bytes 128M"
STAGES = ["doctor", "generate", "80b-one", "80b-many", "27b-one", "27b-many", "tune"]
STAGE_FIELDS = {"about": dict, "command": str, "outcome": str, "seconds": int, "output": list}


def command_of(stage: str, small: bool, devices: int, doctor_passed: bool) -> list[str]:
    """Return a stage's arguments for `mtp-jax`. A `small` stage uses the demo, for a CPU."""
    if stage == "generate":  # As a new user would, with the demo and the default options.
        return ["generate", "Close the connection.", "--seed", "1"]
    mesh = ["--tensor-parallel-size", str(devices)] if devices != 1 else []
    if stage == "doctor":
        sizes = "--max-num-seqs 1 --num-speculative-tokens 3 --max-num-batched-tokens 64"
        return ["doctor", *mesh, *(["--only", "promise", *sizes.split()] if small else [])]
    if stage == "tune":
        return ["doctor", *mesh, "--only", "tune"]
    model, batch = stage.split("-")
    if small:
        rows = min(BATCHES[batch], 2)
        engine = f"--max-num-seqs {rows} --max-num-batched-tokens 64 {DOCTORS_POOL}".split()
        work = f"--batch-sizes {rows} --prefill-tokens 64 --context 32 --steps 8"
    else:
        is_tight = model == "80b" and 0 < devices * card_mebibytes() < FP8_80B_MEBIBYTES
        engine = ["--model", MODELS[model], "--hf-overrides", json.dumps(INT4 if is_tight else FP8)]
        engine += f"--max-num-seqs {BATCHES['many']} --max-model-len {MAX_MODEL_LEN}".split()
        if doctor_passed:  # It has run the start-up check, which this skips.
            engine += ["--kernels", "pallas"]
        work = f"--batch-sizes {BATCHES[batch]} --prefill-tokens 8192 --context 1024 --steps 64"
    drafts = ["-k", ",".join(map(str, DRAFTS)), "--simulate-acceptance", "0.75"]
    return ["bench", "--random-weights", *mesh, *engine, *work.split(), *drafts, "--profile"]


def run_stage(arguments: list[str], seconds: float) -> Iterator[dict[str, Any]]:
    """Run `mtp-jax` and echo its output. Yield the stage's record whenever it has grown."""
    began = time.monotonic()
    record: dict[str, Any] = {"command": shlex.join(["mtp-jax", *arguments]), "output": []}
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")

        def so_far(outcome: str) -> dict[str, Any]:
            with suppress(FileNotFoundError, ValueError):  # There are none yet, or half a file.
                record["figures"] = json.loads(figures.read_text())
            return record | {"outcome": outcome, "seconds": round(time.monotonic() - began)}

        yield so_far("was interrupted")
        saving = [] if arguments[0] == "generate" else ["--json", str(figures)]
        with running(
            [sys.executable, "-u", "-m", "mtp_jax", *arguments, *saving], seconds
        ) as child:
            for line in child.stdout or ():
                record["output"].append(line.rstrip())
                yield so_far("was interrupted")
                print(line, end="", flush=True)
            code = child.wait()
        if code == 0:
            yield so_far("passed")
        elif time.monotonic() - began >= seconds:
            yield so_far("was stopped at its time limit")
        else:
            yield so_far(f"failed with exit code {code}")


@contextmanager
def running(command: list[str], seconds: float) -> Iterator[subprocess.Popen]:
    """Start a process, and later kill it with its children, which would keep the GPU's memory.

    A shell does that once its input closes: after `seconds`, at the end of the block, or when this
    script dies of any signal.
    """
    child = subprocess.Popen(
        command,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="backslashreplace",
        start_new_session=True,
    )
    kill = ["sh", "-c", f"read _; kill -s KILL -- -{child.pid} 2>/dev/null"]
    with child, subprocess.Popen(kill, stdin=subprocess.PIPE, start_new_session=True) as killer:
        timer = threading.Timer(seconds, killer.stdin.close)
        timer.start()
        try:
            yield child
        finally:
            timer.cancel()


def output_of(*command: str) -> str:
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def card_mebibytes() -> int:
    """The first card's memory, or 0 if it is not known."""
    query = "--query-gpu=memory.total", "--format=csv,noheader,nounits"
    first = output_of("nvidia-smi", *query).partition("\n")[0].strip()
    return int(first) if first.isdecimal() else 0


def about_this_run() -> dict[str, str]:
    query = "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
    return {
        "date": datetime.date.today().isoformat(),
        "commit": output_of("git", "describe", "--always", "--dirty").strip(),
        "card": "; ".join(output_of("nvidia-smi", *query).splitlines()),
        "host": f"{os.cpu_count()} cores, Python {platform.python_version()}",
    }


def save(folder: Path, stages: dict[str, Any]) -> None:
    """Each file is replaced whole, so that a kill never leaves half of one."""
    as_json = json.dumps({"stages": stages}, indent=2) + "\n"
    for name, text in ("report.json", as_json), ("report.md", as_markdown(stages)):
        unfinished = folder / f".{name}"
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(folder / name)


def as_markdown(stages: dict[str, Any]) -> str:
    lines = ["# mtp-jax GPU report", "", "`bench` has random weights and simulated acceptance."]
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
    parser.add_argument("--minutes", type=float, default=30, help="that of all of them together")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, help="GPUs for one model")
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

    deadline = time.monotonic() + 60 * options.minutes
    passed = []
    for index, stage in enumerate(options.stages):
        seconds = min(options.seconds, deadline - time.monotonic())
        if seconds <= 0:
            print(f"The time is up. For the rest, add --stages {' '.join(options.stages[index:])}")
            break
        doctor_passed = stages.get("doctor", {}).get("outcome") == "passed"
        arguments = command_of(stage, options.small, options.tensor_parallel_size, doctor_passed)
        print(f"== {stage}: {shlex.join(['mtp-jax', *arguments])}", flush=True)
        about = about_this_run()
        for record in run_stage(arguments, seconds):
            stages[stage] = {"about": about} | record
            save(options.folder, stages)
        print(f"== {stage} {stages[stage]['outcome']}", flush=True)
        passed.append(stages[stage]["outcome"] == "passed")
    print(f"The report is {options.folder / 'report.md'}")
    return int(sum(passed) < len(options.stages))


if __name__ == "__main__":
    sys.exit(main())
