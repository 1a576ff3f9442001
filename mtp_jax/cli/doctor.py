"""`mtp-jax doctor`: what to run first on a GPU."""

from dataclasses import asdict
from itertools import chain
from typing import Any

import jax
import typer

from mtp_jax import LLM
from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.cli.flags import JsonFile, with_engine_flags, write_json
from mtp_jax.cli.terminal import console, show_table
from mtp_jax.doctor.run import SMALL_ENGINE, check_checkpoint, check_installation
from mtp_jax.engine.devices import claim_gpu_memory, make_mesh
from mtp_jax.engine.options import Options
from mtp_jax.engine.programs import use_compilation_cache


@with_engine_flags
def doctor(engine: dict[str, Any], json_file: JsonFile = None) -> None:
    """Check the kernels, the promise and, with --model, a checkpoint. Exits with 1 on a fault."""
    options = Options(**engine)
    claim_gpu_memory(options.gpu_memory_utilization)
    use_compilation_cache()
    make_mesh(options.tensor_parallel_size)
    checks = check_installation(engine)
    if "model" in engine:  # Loaded first, so that a mistake in its name shows at once.
        llm = LLM(**SMALL_ENGINE | _short_context(options) | engine)
        checks = chain(checks, check_checkpoint(llm, engine["model"]))

    results = []
    with console(stderr=True).status("Checking") as status:
        for result in checks:
            results.append(result)
            status.update(f"Checking: {len(results)} done")
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    failed = sum(result.status == "FAILED" for result in results)
    show_table(
        ["check", "of", "result", "detail"],
        [(x.check, x.subject, x.status, x.detail) for x in results],
        numbers=False,
    )
    verdict = f"{failed} failed" if failed else "nothing failed"
    console().print(f"{about['device']}, jax {about['jax']}: {verdict}")
    write_json(json_file, about | {"ok": not failed, "results": list(map(asdict, results))})
    if failed:
        raise typer.Exit(1)


def _short_context(options: Options) -> dict[str, Any]:
    """A small pool, which leaves a GPU room for the other checks."""
    config = read_config(find_folder(options.model, weights=False), options.hf_overrides)
    return {"max_model_len": min(config.context_length, 1024)}
