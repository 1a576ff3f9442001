"""The engine, which turns requests into steps on the device.

    engine.py      `Engine`, the one interface that `LLM` and the tools use
    scoring.py     `Scorer`, which runs given tokens through the model and generates nothing
    build.py       makes either of them from `Options`
    loop.py        the step loop, which joins the scheduler, the runner and the requests
    constrained_step.py   drafts and writes the masks, for a step that has a constraint
    scheduler/     decides what each step runs, in plain Python
    runner.py      holds the weights and the state, and pads each step to a compiled size
    batches.py     turns the sequences of a step into padded arrays
    compiler.py    compiles programs ahead of their use
    weights.py     writes weights into their stacks, on loading and on an update
    kernel_selection.py   chooses the kernels, and checks them on the cases of kernel_cases.py
    programs/      the jitted programs; custom_programs.py is their interface for other code
    disk_cache.py  keeps compiled programs between runs
    memory/        how many slots and pages fit

A tool that needs more than the public `LLM` calls `mtp_jax.llm.engine_of(llm)`. The loop, the
scheduler and the runner are private to this package.
"""
