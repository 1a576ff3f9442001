"""Faults of other engines, planted in a real decode by changing its state between steps."""

from contextlib import contextmanager
from dataclasses import replace
from operator import ne
from unittest import mock

import jax
import numpy as np

from mtp_jax import SamplingParams
from mtp_jax.engine.programs.decoded import Decoded
from mtp_jax.engine.programs.jitted import put, take
from testkit.rig import chosen_logprobs


class Planter:
    """Each fault acts after a decode step, on its victims: a dict from row to sequence."""

    def __init__(self, engine):
        self.engine = engine
        self.runner = engine.runner
        self.onsets = {}  # By sequence: how many tokens it had when the fault first struck.
        self._early = {}

    def stale_state(self, victims, result):
        """Once, the recurrent state goes back to what it was after the prompt."""
        for seq in self._fresh(victims):
            self._set("recurrent_state", seq.slot, self._early[seq])

    def rejected_drafts_kept(self, victims, result):
        for seq in victims.values():
            self._set("pending", seq.slot, result.drafts.shape[1] + 1)

    def slots_swapped(self, victims, result):
        """Once, two requests trade their recurrent states."""
        fresh = self._fresh(victims)
        if len(fresh) % 2:
            del victims[next(row for row, seq in victims.items() if seq is fresh[-1])]
        for one, other in zip(fresh[::2], fresh[1::2], strict=False):
            for name in ("recurrent_state", "log", "pending", "conv"):
                first = self._get(name, one.slot)
                second = self._get(name, other.slot)
                self._set(name, one.slot, second)
                self._set(name, other.slot, first)

    def conv_off_by_one(self, victims, result):
        """After each step the window of the convolution lags by a token."""
        for seq in victims.values():
            self._set("conv", seq.slot, np.roll(self._get("conv", seq.slot), 1, axis=1))

    def drafts_unverified(self, victims, result):
        """The first draft that is wrong goes out in place of its correction."""
        for row, seq in victims.items():
            if (accepted := result.accepted[row]) < result.drafts.shape[1]:
                self._emit(result, row, seq, result.drafts[row, accepted])

    def run_of_zeros(self, victims, result):
        for row, seq in victims.items():
            if len(seq.token_ids) < self.onsets.get(seq, np.inf) + 16:
                result.accepted[row] = 0
                self._set("length", seq.slot, seq.num_computed_tokens + 1)
                self._set("pending", seq.slot, 1)
                self._emit(result, row, seq, 0)

    @contextmanager
    def planted(self, fault, strikes):
        """`strikes` says of a running sequence whether the fault is to act on it now."""
        decode = self.runner.decode

        def faulty(batch):
            running = {seq.slot: seq for seq in self.engine.scheduler.running}
            rows = {
                row: running[slot] for row, slot in enumerate(batch.words[:, batch.SLOT]) if slot
            }
            for seq in rows.values():
                if fault == "stale_state" and seq not in self._early:
                    self._early[seq] = self._get("recurrent_state", seq.slot)
            result = np.array(decode(batch))
            victims = {row: seq for row, seq in rows.items() if strikes(seq)}
            getattr(self, fault)(victims, Decoded.unpacked(result))  # It views the same memory.
            for seq in victims.values():
                self.onsets.setdefault(seq, len(seq.token_ids))
            return result

        in_turns = mock.patch.object(self.engine, "runs_ahead", False)
        # Otherwise a faulty answer and a clean one with the same tokens would share their pages.
        uncached = mock.patch.object(self.engine.scheduler, "_cache_answer_block")
        with mock.patch.object(self.runner, "decode", faulty), in_turns, uncached:
            yield self

    @contextmanager
    def stale_snapshots(self, llm, prompts):
        """The snapshot of each prompt's first block is taken eight tokens before it ends."""
        restore = self.runner.restore
        stale = {}
        for prompt in prompts:
            with llm._engine.scoring() as scorer:
                seq = scorer.place(prompt[:56])
                self.runner.prefill([(seq, 0)])
                stale[tuple(prompt)] = self._get("recurrent_state", seq.slot)
        generated(llm, prompts, SamplingParams(max_tokens=1))

        def faulty(slot, snapshot):
            restore(slot, snapshot)
            (seq,) = (seq for seq in self.engine.scheduler.running if seq.slot == slot)
            self._set("recurrent_state", slot, stale[tuple(seq.prompt)])

        with mock.patch.object(self.runner, "restore", faulty):
            yield self

    def _fresh(self, victims):
        return [seq for seq in victims.values() if seq not in self.onsets]

    def _emit(self, result, row, seq, token):
        result.scores.token[row, result.accepted[row]] = token
        self._set("token", seq.slot, token)

    def _get(self, name, slot):
        return jax.device_get(take(getattr(self._owner(name), name), slot))

    def _set(self, name, slot, value):
        state = self.runner.state
        owner = self._owner(name)
        changed = owner.replace(**{name: put(getattr(owner, name), slot, value)})
        slots = changed if owner is state.slots else state.slots.replace(deltanet=changed)
        self.runner._state = state.replace(slots=slots)

    def _owner(self, name):
        slots = self.runner.state.slots
        return slots if hasattr(slots, name) else slots.deltanet


IN_DECODE = [
    "stale_state",
    "rejected_drafts_kept",
    "slots_swapped",
    "conv_off_by_one",
    "drafts_unverified",
    "run_of_zeros",
]
FAULTS = [*IN_DECODE, "stale_snapshot"]
DIAGNOSES = {
    "stale_state": "stale_state",
    "rejected_drafts_kept": "rejected_drafts",
    "slots_swapped": "swapped_requests",
    "conv_off_by_one": "shifted_convolution",
    "drafts_unverified": "unverified_drafts",
    "run_of_zeros": "nan_logits",
    "stale_snapshot": "stale_state",
}


def generated(llm, prompts, params, seed=0):
    """Rows for `verify`."""
    each = [replace(params, seed=seed + index, logprobs=0) for index in range(len(prompts))]
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], each, use_tqdm=False)
    outs = [result.outputs[0] for result in results]
    return [
        row(index, prompt, out.token_ids, chosen_logprobs(out), params)
        for index, (prompt, out) in enumerate(zip(prompts, outs, strict=True))
    ]


def row(name, prompt, tokens, logprobs, params):
    given = {
        name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "ignore_eos")
    }
    return {
        "id": name,
        "prompt_token_ids": prompt,
        "token_ids": tokens,
        "logprobs": logprobs,
    } | given


def with_seeds(rows, seed=0):
    """The rows that `generated` made from this seed, each with its own."""
    return [row | {"seed": seed + index} for index, row in enumerate(rows)]


def corrupted(llm, fault, prompts, params, seed=0, onset=None):
    """The same with a fault, which starts after `onset` tokens or else after 16 to 95."""
    planter = Planter(llm._engine._loop)
    if fault == "stale_snapshot":
        with planter.stale_snapshots(llm, prompts):
            return generated(llm, prompts, params, seed)

    def strikes(seq):
        return len(seq.token_ids) >= (onset or 16 + seq.seed // 2 * 37 % 80)

    with planter.planted(fault, strikes):
        return generated(llm, prompts, params, seed)


def first_change(row, clean, logprobs=True):
    """The index of the first token, or log-probability, that a fault changed."""
    keys = ["token_ids", "logprobs"][: 1 + logprobs]
    differences = zip(*(map(ne, row[key], clean[key]) for key in keys), strict=True)
    return next((at for at, differs in enumerate(differences) if any(differs)), None)
