"""Plants a fault in a server, which strikes only under one kind of traffic.

As a program, this is `mtp-jax` with an extra first argument: a file that names the current fault.
"""

import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from mtp_jax.cli.main import main
from mtp_jax.engine.loop import StepLoop
from testkit.faults import Planter

LONG_PROMPT = 256
HEAD_NORM = "mtp.pre_fc_norm_hidden.weight"


def strikes(fault, loop, seq):
    """Whether the traffic of the moment triggers `fault` in a running sequence."""
    running = loop.scheduler.running
    if fault == "crowd":
        return len(running) >= 4
    if fault == "long prefill":
        others = [other for other in running if other is not seq]
        is_long_answer = seq.request.params.max_tokens > 32
        return is_long_answer and any(len(other.prompt) > LONG_PROMPT for other in others)
    return fault == "warm cache" and seq.num_cached_tokens > 0


@contextmanager
def planted(switch):
    """Every step loop in this process suffers the fault that the file `switch` names."""
    step = StepLoop.step

    def faulty_step(loop):
        fault = switch.read_text()
        if fault in ("crowd", "long prefill") and len(loop.scheduler.running) > 1:
            time.sleep(0.002)  # A tiny model could finish before the other requests have arrived.
        weights = loop.runner.weights
        miswired = {}
        if fault == "head":
            miswired[HEAD_NORM] = weights[HEAD_NORM] - 1  # As if the norm did not add 1 to it.
        with (
            mock.patch.dict(weights, miswired),
            Planter(loop).planted("conv_off_by_one", partial(strikes, fault, loop)),
        ):
            return step(loop)

    with mock.patch.object(StepLoop, "step", faulty_step):
        yield


if __name__ == "__main__":
    with planted(Path(sys.argv[1])):
        main(sys.argv[2:])
