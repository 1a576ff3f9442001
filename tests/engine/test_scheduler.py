"""The scheduler and the prefix cache, with no model."""

from array import array
from itertools import cycle, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax.engine.scheduler.plan import Restore, Start
from mtp_jax.engine.scheduler.scheduler import Scheduler
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.limits import BLOCK, SCRATCH

WINDOW = 9
WRONG = 1  # A draft that is rejected.


def token(letter, position):
    return ord(letter) * BLOCK + position % BLOCK


def prompt(blocks, rest=1):
    letters = "".join(letter * BLOCK for letter in blocks) + "a" * rest
    return [token(letter, position) for position, letter in enumerate(letters)]


class Device:
    """In place of numbers, its pages and rows hold the text that they were computed from.

    As in the engine, a step's result is read only after the next step has run.
    """

    def __init__(self, slots=4, pages=100, snapshots=0, blocks=2, kept=(WINDOW,), recurrent=True):
        self.scheduler = Scheduler(slots, pages, snapshots, blocks, recurrent)
        self.kept = cycle(kept)
        self.pages = {}
        self.rows = {}
        self.next_token = {}
        self.answers = {}  # By unfinished sequence, the whole of its output.
        self.unread = []
        self.blocks_read = 0

    def add(self, prompt, length=1, letter="a", **how):
        self.scheduler.add(seq := Sequence(prompt, **how))
        self.answers[seq] = [token(letter, len(prompt) + index) for index in range(length)]
        return seq

    def remove(self, seq, failed=False):
        self.scheduler.remove(seq, failed)
        del self.answers[seq]

    def step(self):
        plan = self.scheduler.schedule(WINDOW)
        for transfer in plan.transfers:
            match transfer:
                case Start(_, slot):
                    self.rows[slot] = None
                case Restore(_, slot, snapshot):
                    self.rows[slot] = self.rows[snapshot]
        results = [*self._prefill(plan), *map(self._decode, plan.decoding)]
        self.scheduler.prefill_dispatched(plan)
        self.scheduler.decode_dispatched(plan, WINDOW)
        self.blocks_read += len(plan.blocks)
        for seq, count, decoded in self.unread:
            if seq in self.answers and (decoded or not seq.token_ids):
                seq.token_ids += self.answers[seq][len(seq.token_ids) :][:count]
                if decoded:
                    self.scheduler.decode_finished([seq], WINDOW)
                if seq.token_ids == self.answers[seq]:
                    self.remove(seq)
        self.unread = results
        return plan

    def finish(self):
        while self.answers:
            self.step()

    def run(self, *prompts, **how):
        """Answer prompts together, and say how many tokens each skipped."""
        seqs = [self.add(prompt, **how) for prompt in prompts]
        self.finish()
        return [seq.num_cached_tokens for seq in seqs]

    def _prefill(self, plan):
        for (seq, start), snapshot in zip(plan.blocks, plan.snapshots, strict=True):
            end = min(start + BLOCK, seq.num_prefill_tokens)
            before = self.rows[seq.slot] if start else (seq.cache_salt, b"")
            assert before == self._text(seq, start)
            self.rows[snapshot] = self._forward(seq, before, seq.tokens(start, end))
            self.rows[seq.slot] = self.rows[snapshot]
            if end == seq.num_prefill_tokens:
                self.next_token[seq.slot] = (seq.token_ids or self.answers[seq][:1])[-1]
                yield seq, 1, False

    def _decode(self, seq):
        salt, data = before = self.rows[seq.slot]
        start = len(data) // 4
        kept = next(self.kept)
        letter = chr(self.answers[seq][0] // BLOCK)
        right = [token(letter, start + offset) for offset in range(kept + 1)]
        assert before == self._text(seq, start)
        assert self.next_token[seq.slot] == right[0]
        _, window = self._forward(seq, before, right[:kept] + [WRONG] * (WINDOW - kept))
        boundary = (start // BLOCK + 1) * BLOCK
        if boundary <= start + WINDOW:
            self.rows[seq.claimed_snapshot] = salt, window[: 4 * boundary]
        self.rows[seq.slot] = salt, window[: 4 * (start + kept)]
        self.next_token[seq.slot] = right[kept]
        return seq, kept, True

    def _text(self, seq, length):
        letter = chr(self.answers[seq][0] // BLOCK)
        output = map(token, repeat(letter), range(len(seq.prompt), length))
        return seq.cache_salt, array("i", [*seq.prompt[:length], *output]).tobytes()

    def _forward(self, seq, before, tokens):
        """Check the pages that precede these tokens, write theirs, and return the new text."""
        salt, old = before
        new = old + array("i", tokens).tobytes()
        for index, start in enumerate(range(0, len(new), 4 * BLOCK)):
            page = seq.pages[index]
            end = start + 4 * BLOCK
            if start < len(old):
                assert self.pages[page][0] == salt
                assert self.pages[page][1].startswith(old[:end])
            if end > len(old):
                assert index >= len(seq.cached_blocks)
                self.pages[page] = salt, new[:end]
        return salt, new


def text_of(block):
    parent, tokens = block.key
    salt, before = (parent, b"") if isinstance(parent, str | None) else text_of(parent)
    return salt, before + tokens


def check_accounts(device, slots, pages, snapshots):
    """Each page and each row has one owner, and those of the cache hold what it says."""
    scheduler = device.scheduler
    cache = scheduler.cache
    seqs = list(device.answers)
    filed = {*cache.idle, *(block for seq in seqs for block in seq.cached_blocks)}
    own = [page for seq in seqs for page in seq.pages[len(seq.cached_blocks) :]]
    every_page = [*own, *(block.page for block in filed), *scheduler.pool.free]
    assert sorted(every_page) == list(range(1, pages + 1))
    rows = [row for seq in seqs for row in (seq.slot, seq.claimed_snapshot) if row != SCRATCH]
    rows += [block.snapshot for block in cache.with_snapshot]
    rows += [*scheduler.free_slots, *cache.free_snapshots]
    assert sorted(rows) == list(range(1, slots + snapshots + 1))
    assert all(device.pages[block.page] == text_of(block) for block in filed)
    assert all(device.rows[block.snapshot] == text_of(block) for block in cache.with_snapshot)
    assert all(seq.may_use_cache or not seq.num_cached_tokens for seq in seqs)
    assert all(seq.num_cached_tokens < len(seq.prompt) for seq in seqs)
    assert all(seq.slot == SCRATCH for seq in scheduler.waiting)


REQUESTS = st.tuples(
    st.builds(prompt, st.text("ab", max_size=3), st.sampled_from([0, 1, 45, 56, 63])).filter(bool),
    st.integers(1, 200),
    st.sampled_from("aab"),
    st.sampled_from([{}, {}, {"cache_salt": "other"}, {"may_use_cache": False}]),
)
UPSETS = st.tuples(st.sampled_from(["preempt", "preempt", "abort", "fail"]), st.integers(0, 4))


@settings(max_examples=300)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=10),
    sizes=st.tuples(st.integers(1, 5), st.integers(8, 16), st.integers(0, 6), st.integers(1, 5)),
    kept=st.lists(st.integers(1, WINDOW), min_size=1, max_size=3).map(lambda x: [*x, WINDOW]),
    upsets=st.dictionaries(st.integers(0, 60), UPSETS),
    recurrent=st.booleans(),
)
def test_each_sequence_reads_only_its_own_state_and_nothing_is_lost(
    requests, sizes, kept, upsets, recurrent
):
    device = Device(*sizes, kept, recurrent)
    slots, pages, snapshots, blocks = sizes
    scheduler = device.scheduler
    for tokens, length, letter, how in requests:
        device.add(tokens, length, letter, **how)
    for step in range(2000):
        may_wait = any(seq.num_in_flight for seq in scheduler.waiting)
        plan = device.step()
        assert bool(plan.blocks) != bool(plan.decoding) or (may_wait and not plan.blocks)
        assert len(plan.blocks) <= blocks
        check_accounts(device, slots, pages, snapshots)
        if step in upsets and scheduler.running:
            upset, index = upsets[step]
            seq = scheduler.running[index % len(scheduler.running)]
            scheduler.preempt(seq) if upset == "preempt" else device.remove(seq, upset == "fail")
        if not device.answers:
            break
    assert not device.answers
    assert scheduler.pool.available == pages


@pytest.mark.parametrize("kept", [[1], [WINDOW], [2, WINDOW, 5]])
@pytest.mark.parametrize("upset", [None, "abort", "preempt"])
def test_a_next_turn_reads_at_most_two_blocks_again_wherever_the_answer_ends(kept, upset):
    for length in [*range(1, 12), *range(190, 210)]:
        device = Device(snapshots=9, kept=kept)
        seq = device.add(prompt("b", 58), 999 if upset == "abort" else length, "c")
        while seq in device.answers and len(seq.token_ids) < max(length - WINDOW, 1):
            device.step()
        if upset and seq in device.answers:
            device.remove(seq) if upset == "abort" else device.scheduler.preempt(seq)
        device.finish()
        old = seq.prompt + seq.token_ids
        for shared in (len(old) - 40, len(old)):
            (skipped,) = device.run([*old[:shared], WRONG])
            assert shared - skipped <= (2 * BLOCK if upset else BLOCK)


def snapshot_lengths(device):
    cached = device.scheduler.cache.with_snapshot
    return sorted(len(text_of(block)[1]) // (4 * BLOCK) for block in cached)


def test_an_answer_keeps_its_last_two_snapshots_and_those_that_another_wants():
    device = Device(snapshots=20)
    device.run(prompt("b"), length=4 * BLOCK + 9)
    assert snapshot_lengths(device) == [1, 4, 5]
    device.run(prompt("b"), length=8 * BLOCK + 9)  # The same answer again, but a longer one.
    assert snapshot_lengths(device) == [1, 4, 5, 8, 9]


@pytest.mark.parametrize("kept", [[1], [WINDOW], [2, WINDOW, 5]])
def test_with_no_recurrent_state_every_block_of_a_prompt_and_its_answer_has_a_snapshot(kept):
    device = Device(pages=20, snapshots=20, kept=kept, recurrent=False)
    device.run(prompt("a" * 9), length=6 * BLOCK + 9)
    assert snapshot_lengths(device) == list(range(1, 16))


def test_no_snapshot_is_filed_for_a_step_that_had_no_row():
    """The only row comes free just after the step that passes the block's end has been given."""
    device = Device(snapshots=1)
    row = device.scheduler.cache.claim_snapshot()
    seq = device.add(prompt("", 60), 30)
    while not seq.num_in_flight:
        device.step()
    device.scheduler.cache.return_snapshot(row)
    device.finish()
    assert snapshot_lengths(device) == []


def test_nothing_of_a_sequence_that_failed_is_matched_again():
    device = Device(snapshots=9)
    seq = device.add(prompt("ab"), 200)
    while len(seq.token_ids) < 100:
        device.step()
    device.remove(seq, failed=True)
    assert [device.run(prompt("aba")) for _ in range(2)] == [[0], [3 * BLOCK]]


def test_a_long_prompt_stalls_neither_decoding_nor_a_short_prompt():
    device = Device()
    long = device.add([0] * 5000)
    short = device.add([0] * 10, 99)
    assert device.step().blocks == [(long, 0), (short, 0)]
    assert [device.step().decoding for _ in range(4)] == [[short], [], [short], []]


def test_the_youngest_gives_way_and_resumes_first():
    device = Device(slots=2, pages=3)
    oldest, younger, last = (device.add([0] * 50, 100) for _ in range(3))
    while not device.step().preemptions:
        pass
    assert (device.scheduler.running, list(device.scheduler.waiting)) == ([oldest], [younger, last])


@pytest.mark.parametrize("kept", [[1], [WINDOW]])
def test_under_constant_pressure_a_recomputation_buys_many_tokens(kept):
    """Each sequence would fill half of the pool, and there is no cache to resume from."""
    device = Device(slots=8, pages=12, kept=kept)
    seqs = [device.add([0] * (20 + 7 * index), 260) for index in range(12)]
    resumed_at = {}
    while device.answers:
        plan = device.step()
        for seq in (seq for seq, start in plan.blocks if not start and seq.token_ids):
            assert len(seq.token_ids) - resumed_at.get(seq, -BLOCK) >= BLOCK // 2
            resumed_at[seq] = len(seq.token_ids)
    assert len(resumed_at) > len(seqs) // 2


def test_a_preempted_sequence_resumes_from_its_own_answer():
    device = Device(snapshots=9)
    seq = device.add(prompt("b"), 300)
    while len(seq.token_ids) < 200:
        device.step()
    device.scheduler.preempt(seq)
    before = device.blocks_read
    device.finish()
    assert (device.blocks_read - before, seq.num_cached_tokens) == (1, 0)


def test_prompts_that_arrive_together_read_what_they_share_once():
    device = Device(snapshots=9, blocks=8)
    assert device.run(*(prompt("abc" + rest * 9) for rest in "xyz")) == [0, 3 * BLOCK, 3 * BLOCK]
    assert device.blocks_read == 3 + 3 * 10


def test_one_that_waits_for_a_prefix_holds_up_no_other():
    device = Device(snapshots=9)
    leader, _, short = map(device.add, [prompt("a" * 9), prompt("a" * 9), prompt("")])
    assert device.step().blocks == [(leader, 0), (short, 0)]


def test_a_prompt_that_parts_anywhere_loses_less_than_the_first_had_left():
    for common in range(41):
        device = Device(snapshots=30)
        device.run(prompt("a" * 40))
        (skipped,) = device.run(prompt("a" * common + "b"))
        assert common - skipped // BLOCK <= max(40 - common - 1, 0)
        assert device.run(prompt("a" * common + "c")) == [common * BLOCK]  # It has learnt where.


def test_the_least_recently_used_snapshot_goes_first():
    device = Device(snapshots=2)
    hits = [bool(*device.run(prompt(name))) for name in "abacab"]
    assert hits == [False, False, True, False, True, False]


def test_the_least_recently_used_page_goes_first():
    device = Device(pages=3, snapshots=9)
    hits = [bool(*device.run(prompt(name))) for name in "abacab"]
    assert hits == [False, False, True, False, True, False]
