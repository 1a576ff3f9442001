"""`mtp-jax bench`: time prefill and decode, and print a table."""

import os
import platform
from dataclasses import asdict
from typing import Annotated, Any

import jax
import typer

from mtp_jax import LLM
from mtp_jax.bench.contenders import Transformers
from mtp_jax.bench.floor import read_bandwidth
from mtp_jax.bench.run import Row, Workload, run
from mtp_jax.checkpoint.folder import find_folder
from mtp_jax.cli.flags import JsonFile, number_list, with_engine_flags, write_json
from mtp_jax.cli.terminal import console, inert, show_table
from mtp_jax.engine.limits import MAX_DRAFTS
from mtp_jax.engine.options import MAX_SEQUENCES
from mtp_jax.errors import require_int, require_real


@with_engine_flags
def bench(
    engine: dict[str, Any],
    batch_sizes: Annotated[str, typer.Option(help="Requests that decode together.")] = "1,8",
    drafts: Annotated[
        str | None,
        typer.Option(
            "--drafts", "-k", help="Values of k, as in 0,2,3. Default: 0 and the engine's."
        ),
    ] = None,
    prefill_tokens: Annotated[int, typer.Option(min=1, help="The prompt to prefill.")] = 512,
    context: Annotated[
        int | None, typer.Option(min=1, help="Decode after this many random tokens.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps in a trial.")] = 16,
    repeats: Annotated[int, typer.Option(min=1, help="Trials, of which the median counts.")] = 3,
    simulate_acceptance: Annotated[
        float | None,
        typer.Option(help="Run the head, but make each draft right with this probability."),
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Need only the model's config.json.")
    ] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Time transformers in the same run.")
    ] = False,
    json_file: JsonFile = None,
) -> None:
    """Time prefill and decode beside the memory-bandwidth floor."""
    sizes = number_list("--batch-sizes", batch_sizes, 1, engine.get("max_num_seqs", MAX_SEQUENCES))
    ks = None if drafts is None else number_list("--drafts", drafts, 0, MAX_DRAFTS)
    if simulate_acceptance is not None:
        require_real("--simulate-acceptance", simulate_acceptance, 0, 1)
    if transformers and "hf_overrides" in engine:
        raise ValueError("--transformers reads config.json as it is, so it excludes --hf-overrides")
    if random := random_weights or engine.get("load_format") == "dummy":
        engine["load_format"] = "dummy"
    if ks:
        engine["num_speculative_tokens"] = max(ks)
    engine.setdefault("max_num_seqs", max(sizes))

    llm = LLM(**engine)
    for flag, length in {"--prefill-tokens": prefill_tokens, "--context": context or 1}.items():
        require_int(flag, length, 1, llm.max_model_len - 1)
    setup, peer = llm._engine.runner.setup, None
    if transformers:
        folder = find_folder(engine.get("model"), weights=not random)
        peer = Transformers(folder, setup.dtype, random)
    ks = ks or sorted({0, llm._engine.k})
    load = Workload(prefill_tokens, sizes, ks, context, steps, repeats, simulate_acceptance)
    device, bandwidth = jax.devices()[0], read_bandwidth()
    rows = run(llm, peer, load, bandwidth)

    cpu = f"{os.cpu_count()} {platform.machine()} cores"
    about = {
        "model": engine.get("model", "demo"),
        "weights": "random" if random else "trained",
        "dtype": setup.dtype,
        "kernels": str(setup.kernels),
        "device": cpu if device.platform == "cpu" else device.device_kind,
        "tensor_parallel_size": setup.mesh.size if setup.mesh else 1,
        "read_bandwidth": f"{bandwidth / 1e9:.1f} GB/s",
        "jax": jax.__version__,
    } | ({"transformers": peer.version} if peer else {})
    console().print(inert(", ".join(f"{key.replace('_', ' ')}: {x}" for key, x in about.items())))
    _show(rows, load, beside_peer=transformers)
    if simulate_acceptance is not None and any(ks):
        console().print(f"* simulated acceptance of {simulate_acceptance:g}")
    write_json(json_file, about | {"workload": asdict(load), "rows": list(map(asdict, rows))})


def _show(rows: list[Row], load: Workload, *, beside_peer: bool) -> None:
    headings, lines = ["work", "batch", "k", "tokens/s", "per step", "floor", "of floor"], []
    for row in rows:
        name = f"prefill {load.prefill_tokens}" if row.work == "prefill" else row.work
        cells = [name + "*" * (row.simulated_acceptance is not None), row.batch]
        if row.floor_speed:
            cells += [row.k, f"{row.speed:.1f}", f"{row.tokens_per_step:.2f}"]
            cells += [f"{row.floor_speed:.1f}", f"{row.speed / row.floor_speed:.0%}"]
        else:
            cells += ["", f"{row.speed:.1f}", "", "", ""]
        if row.transformers_speed:
            cells += [f"{row.transformers_speed:.1f}", f"{row.speed / row.transformers_speed:.2f}x"]
        lines.append(cells)
    show_table(headings + ["transformers", "ratio"] * beside_peer, lines)
