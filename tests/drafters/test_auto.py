"""`num_speculative_tokens="auto"`, on a simulated clock, and in the engine."""

import numpy as np
import pytest

from mtp_jax.drafters.auto import CHOICES, Chooser
from testkit.rig import job, varied

COSTS = {  # By k, against a plain step.
    "memory-bound": {0: 1, 2: 1.15, 4: 1.35},
    "between": {0: 1, 2: 1.6, 4: 2.3},
    "compute-bound": {0: 1, 2: 2.8, 4: 4.6},
}


def simulate(chooser, costs, batch, acceptance, steps, stalls=None):
    """Tokens for each request in a plain step's time, and the ks. A step is read a step late."""
    rng = np.random.default_rng(0)
    tokens = 0
    seconds = 0
    ks = []
    unread = []
    for _ in range(steps):
        ks.append(k := chooser.choose(batch))
        accepted = np.minimum(rng.geometric(1 - acceptance, batch) - 1, k)
        timing = costs[k] * rng.lognormal(0, 0.05) * (5 if rng.random() < 0.02 else 1)
        unread.append((batch, k, accepted.tolist(), timing, (stalls or {}).pop(k, 0)))
        if len(unread) > 1:
            chooser.record(*unread.pop(0))
        tokens = tokens + accepted.mean() + 1
        seconds = seconds + costs[k]
    return tokens / seconds, ks


def best(costs, acceptance):
    return max(sum(acceptance**n for n in range(k + 1)) / costs[k] for k in CHOICES)


@pytest.mark.parametrize("machine", COSTS)
@pytest.mark.parametrize("batch", [1, 4, 32])
def test_it_stays_near_the_best_choice_as_acceptance_changes(machine, batch):
    chooser = Chooser()
    costs = COSTS[machine]
    for acceptance in (0.2, 0.9, 0.01, 0.5, 0.75):
        speed, _ = simulate(chooser, costs, batch, acceptance, 1500)
        assert speed > max(0.95, 0.9 * best(costs, acceptance)), acceptance


def test_it_soon_stops_drafting_when_acceptance_collapses():
    chooser = Chooser()
    assert simulate(chooser, COSTS["memory-bound"], 1, 0.95, 300)[1][-1] == 4
    _, ks = simulate(chooser, COSTS["memory-bound"], 1, 0.001, 40)
    assert ks.index(0) < 9


def test_it_notices_when_a_choice_gets_cheaper():
    chooser = Chooser()
    simulate(chooser, COSTS["compute-bound"], 8, 0.7, 300)
    _, ks = simulate(chooser, COSTS["memory-bound"], 8, 0.8, 800)
    assert ks[-200:].count(4) > 180


def test_a_choice_whose_steps_were_dropped_is_tried_again():
    chooser = Chooser()
    for _ in range(6):
        chooser.choose(1)
    assert set(simulate(chooser, COSTS["between"], 1, 0.5, 12)[1]) == set(CHOICES)


def test_a_short_run_compiles_one_program():
    _, ks = simulate(Chooser(), COSTS["between"], 1, 0.7, 900, dict.fromkeys(CHOICES, 100))
    assert set(ks[:200]) == {2}
    assert len(set(ks[:400])) == 2
    assert set(ks) == set(CHOICES)


@pytest.mark.parametrize("script", [None, varied(4)])
@pytest.mark.slow
def test_the_output_is_the_same(rig, monkeypatch, script):
    monkeypatch.setattr("mtp_jax.drafters.auto._PATIENCE", 0)
    monkeypatch.setattr(rig.engine, "chooser", Chooser())
    (out,) = rig.check([job(60, max_tokens=40, trace=True)], script, k="auto")
    assert {len(step.drafts) for step in out.steps} == set(CHOICES)
