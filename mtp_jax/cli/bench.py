"""`mtp-jax bench`: time prefill and decode, and print a table."""

import os
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from mtp_jax import LLM
from mtp_jax.checkpoint.folder import find_folder
from mtp_jax.cli.flags import JsonFile, number_list, with_engine_flags, write_json
from mtp_jax.cli.terminal import console, inert, show_table
from mtp_jax.drafters.auto import AUTO, Drafts, choices
from mtp_jax.engine.memory.devices import claim_gpu_memory
from mtp_jax.engine.options import MAX_SEQUENCES, Options
from mtp_jax.errors import InputError, require_int, require_real
from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.tools.bench.contenders import Transformers
from mtp_jax.tools.bench.floor import read_bandwidth
from mtp_jax.tools.bench.run import Profile, Row, Workload, profile, run, run_remote


@with_engine_flags
def bench(
    engine: dict[str, Any],
    batch_sizes: Annotated[str, typer.Option(help="Requests that decode together.")] = "1,8",
    drafts: Annotated[
        str | None,
        typer.Option(
            "--drafts", "-k", help="Values of k, as in 0,2,auto. Default: 0 and the engine's."
        ),
    ] = None,
    prefill_tokens: Annotated[int, typer.Option(min=1, help="The prompt to prefill.")] = 512,
    context: Annotated[
        int | None, typer.Option(min=1, help="Decode after this many random tokens.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Decode steps in a trial: 16, or 128 tokens of a URL.")
    ] = None,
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
    profiled: Annotated[
        bool, typer.Option("--profile", help="Show a decode step's time by kernel too.")
    ] = False,
    url: Annotated[
        str | None, typer.Option(help="Time this OpenAI-compatible server instead.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="VLLM_API_KEY")] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="Default: the first that it lists.")
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time prefill and decode beside the memory-bandwidth floor."""
    sizes = number_list("--batch-sizes", batch_sizes, 1, engine.get("max_num_seqs", MAX_SEQUENCES))
    if url is not None:
        local = drafts, context, random_weights, transformers, simulate_acceptance, profiled
        if engine or any(local):
            raise InputError("--url times a server as it is, so it excludes the engine's flags")
        load = Workload(prefill_tokens, sizes, [], None, steps or 128, repeats, None)
        _bench_server(url, api_key, served_model_name, load, json_file)
        return
    ks = None if drafts is None else _drafts(drafts)
    if simulate_acceptance is not None:
        require_real("--simulate-acceptance", simulate_acceptance, 0, 1)
    if transformers and "hf_overrides" in engine:
        raise InputError("--transformers reads config.json as it is, so it excludes --hf-overrides")
    if random := random_weights or engine.get("load_format") == "dummy":
        engine["load_format"] = "dummy"
    if ks:
        engine["num_speculative_tokens"] = max(ks, key=lambda k: max(choices(k)))
    engine.setdefault("max_num_seqs", max(sizes))

    claim_gpu_memory(Options(**engine).gpu_memory_utilization)
    bandwidth = read_bandwidth()  # The engine will leave a card no room for this.
    llm = LLM(**engine)
    for flag, length in {"--prefill-tokens": prefill_tokens, "--context": context or 1}.items():
        require_int(flag, length, 1, llm.max_model_len - 1)
    setup = llm._engine.runner.setup
    peer = None
    if transformers:
        folder = find_folder(engine.get("model"), weights=not random)
        peer = Transformers(folder, setup.dtype, random)
    ks = ks or list(dict.fromkeys([0, llm._engine.k]))
    load = Workload(prefill_tokens, sizes, ks, context, steps or 16, repeats, simulate_acceptance)
    device = jax.devices()[0]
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
    report = _report(about, rows, load, json_file)
    if profiled:  # Last, so that a profiler that fails loses no timing.
        profiles = profile(llm, load)
        for one in profiles:
            _show_profile(one)
        write_json(json_file, report | {"profiles": list(map(asdict, profiles))})


def _drafts(text: str) -> list[Drafts]:
    parts = text.replace(",", " ").split()
    fixed = " ".join(part for part in parts if part != AUTO)
    ks: list[Drafts] = [AUTO] if AUTO in parts else []
    return [*(number_list("--drafts", fixed, 0, MAX_DRAFTS) if fixed or not ks else ()), *ks]


def _bench_server(
    url: str, api_key: str | None, name: str | None, load: Workload, json_file: Path | None
) -> None:
    # These need httpx and pydantic, which timing the engine does without.
    from mtp_jax.oracle.sweep.client import Server
    from mtp_jax.tools.bench.remote import Remote

    server = Server(url, api_key, name=name)
    about = {"url": server.shown_url, "model": server.name}
    _report(about, run_remote(Remote(server), load), load, json_file)


def _report(
    about: dict[str, Any], rows: list[Row], load: Workload, json_file: Path | None
) -> dict[str, Any]:
    console().print(inert(", ".join(f"{key.replace('_', ' ')}: {x}" for key, x in about.items())))
    _show(rows, load)
    if load.acceptance is not None and any(load.drafts):
        console().print(f"* simulated acceptance of {load.acceptance:g}")
    report = about | {"workload": asdict(load), "rows": list(map(asdict, rows))}
    write_json(json_file, report)
    return report


def _show_profile(step: Profile) -> None:
    total = sum(row.microseconds for row in step.kernels)
    launches = sum(row.launches for row in step.kernels)
    console().print(
        f"A decode step at batch {step.batch} with k = {step.k} spends {total:,.0f} us in "
        f"{launches:,.0f} launches:"
    )
    show_table(
        ["scope", "kernel", "launches", "us", "share"],
        [
            (
                x.scope,
                x.kernel,
                f"{x.launches:g}",
                f"{x.microseconds:,.1f}",
                f"{x.microseconds / total:.1%}",
            )
            for x in step.kernels
        ],
    )


def _show(rows: list[Row], load: Workload) -> None:
    """Columns that no row fills are left out."""

    def cells(row: Row) -> dict[str, Any]:
        name = f"prefill {load.prefill_tokens}" if row.work == "prefill" else row.work
        floor = row.floor_speed
        peer = row.transformers_speed
        return {
            "work": name + "*" * (row.simulated_acceptance is not None),
            "batch": row.batch,
            "k": row.k if row.work == "decode" else None,
            "tokens/s": f"{row.speed:.1f}",
            "per step": row.tokens_per_step and f"{row.tokens_per_step:.2f}",
            "floor": floor and f"{floor:.1f}",
            "of floor": floor and f"{row.speed / floor:.0%}",
            "transformers": peer and f"{peer:.1f}",
            "ratio": peer and f"{row.speed / peer:.2f}x",
        }

    lines = list(map(cells, rows))
    names = [name for name in lines[0] if any(line[name] is not None for line in lines)]
    show_table(names, [["" if x[name] is None else x[name] for name in names] for x in lines])
