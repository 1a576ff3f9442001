"""Which checks run on this machine, and in what order."""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax

from mtp_jax.bench.floor import read_bandwidth
from mtp_jax.checkpoint.folder import demo_folder, read_json
from mtp_jax.doctor import kernels, model
from mtp_jax.doctor.result import Result, guarded, judged
from mtp_jax.engine.selection import machine_obstacle, native_obstacle
from mtp_jax.llm import LLM
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.native.build import instructions

# Two layers at Qwen3-Next-80B's widths, in FP8, with fewer experts.
_REAL_WIDTHS = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 32,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
SMALL_ENGINE: dict[str, Any] = {"max_num_seqs": 8, "max_num_batched_tokens": 256}
"""Options under which few programs need compiling."""


def check_installation(options: dict[str, Any]) -> Iterator[Result]:
    """The kernels against their twins, the promise, and then each operation's time."""
    gpu = jax.default_backend() == "gpu"
    obstacle = "kernels other than 'xla'" if options.get("kernels") == "xla" else machine_obstacle()
    forms = Kernels(frozenset() if obstacle else OPERATIONS, gpu)
    if obstacle:
        yield Result("twin", "the kernels", "skipped", f"they need {obstacle}")
    work = kernels.REAL if gpu else [] if obstacle else kernels.SMALL
    yield from _each("twin", work, kernels.against_twin, forms)

    native = not gpu and options.get("kernels") != "xla"
    if native and (obstacle := native_obstacle()):
        detail = f"XLA's slower forms are in use; the kernels need {obstacle}"
        yield Result("twin", "the CPU's kernels", "skipped", detail)
    elif native:
        yield judged("twin", "the CPU's kernels", True, f"in use, for {', '.join(instructions())}")
        yield from _each("twin", kernels.NATIVE, kernels.against_twin, Kernels(native=True))

    subject = "random weights at Qwen3-Next-80B's widths" if gpu else "the demo"
    yield from guarded("promise", subject, partial(_built_in_promise, options, gpu, subject))

    # An interpreter's time means nothing, so a CPU times the forms that it generates with.
    timed, bandwidth = forms if gpu else Kernels(native=native and not obstacle), read_bandwidth()
    work = kernels.TIMED if gpu else kernels.SMALL
    yield from _each("time", work, kernels.against_floor, timed, bandwidth)


def check_checkpoint(llm: LLM, name: str) -> Iterator[Result]:
    for check in (model.perplexity, model.acceptance, model.promise):
        yield from guarded(check.__name__, name, partial(check, llm, name))


def _each(
    name: str, recipes: list[kernels.Recipe], check: Callable[..., Iterator[Result]], *more: Any
) -> Iterator[Result]:
    for case in (recipe() for recipe in recipes):
        yield from guarded(name, str(case), partial(check, case, *more))


def _built_in_promise(options: dict[str, Any], gpu: bool, subject: str) -> Iterator[Result]:
    shared: dict[str, Any] = {
        name: options[name] for name in ("dtype", "tensor_parallel_size") if name in options
    }
    settings: dict[str, Any] = (
        SMALL_ENGINE | shared | {"num_speculative_tokens": 3, "max_model_len": 512}
    )
    if not gpu:
        yield from model.promise(LLM(**settings), subject)
        return
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as notes:
        config = read_json(demo_folder() / "config.json") | _REAL_WIDTHS
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(folder, load_format="dummy", kernels=options.get("kernels", "auto"), **settings)
    for note in notes:
        if "XLA" in str(note.message):
            yield judged("start-up", subject, False, str(note.message))
    yield from model.promise(llm, subject)
