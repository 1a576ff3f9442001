"""`mtp-jax serve` with the fault that the file named first holds. It is read before each step."""

import sys
from pathlib import Path

from faults import Planter

from mtp_jax.cli.main import main
from mtp_jax.engine.loop import Engine

LONG = 256


def plant(switch):
    step = Engine.step
    fault = {}

    def strikes(engine, sample):
        running = engine.scheduler.running
        return {
            "crowd": len(running) >= 4,
            "long prefill": any(len(x.prompt) > LONG and x is not sample for x in running)
            and sample.request.params.max_tokens > 32,
            "warm cache": sample.skipped > 0,
        }.get(fault["name"], False)

    def faulty_step(engine):
        fault["name"] = switch.read_text()
        gain = "mtp.pre_fc_norm_hidden.weight"
        weights = engine.runner.weights
        right = fault.setdefault("gain", weights[gain])
        weights[gain] = right - 1 if fault["name"] == "head" else right  # As if 1 were not added.
        with Planter(engine).planted("conv_off_by_one", lambda sample: strikes(engine, sample)):
            return step(engine)

    Engine.step = faulty_step


if __name__ == "__main__":
    plant(Path(sys.argv[1]))
    main(sys.argv[2:])
