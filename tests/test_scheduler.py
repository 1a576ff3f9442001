"""The scheduler and the prefix cache, with no model."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax.engine.scheduler.plan import Restore, Start, SwapIn, SwapOut
from mtp_jax.engine.scheduler.scheduler import Scheduler
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.limits import BLOCK, SCRATCH

WINDOW = 4


class Device:
    """In place of numbers, its pages and rows hold the text that they were computed from."""

    def __init__(self, slots=4, pages=100, snapshots=0, blocks=2):
        self.scheduler = Scheduler(slots, pages, snapshots, blocks)
        self.pages = {}
        self.rows = {}
        self.host = {}
        self.blocks_read = 0

    def add(self, prompt, **how):
        self.scheduler.add(seq := Sequence(prompt, **how))
        return seq

    def transfer(self, transfer):
        match transfer:
            case Start(_, slot):
                self.rows[slot] = None
            case Restore(_, slot, snapshot):
                self.rows[slot] = self.rows[snapshot]
            case SwapOut(seq, slot, pages):
                self.host[seq] = self.rows[slot], [self.pages[page] for page in pages]
            case SwapIn(seq, slot, pages, num_cached):
                self.rows[slot], saved = self.host.pop(seq)
                self.pages |= list(zip(pages, saved, strict=False))[num_cached:]

    def step(self):
        plan = self.scheduler.schedule(WINDOW)
        for transfer in plan.transfers:
            self.transfer(transfer)
        reached = {}
        for (seq, start), snapshot in zip(plan.blocks, plan.snapshots, strict=True):
            assert start == reached.get(seq, seq.num_computed_tokens)
            reached[seq] = min(start + BLOCK, len(seq.prompt))
            self.rows[snapshot] = self._read(seq, start, reached[seq])
        self.scheduler.prefill_dispatched(plan)
        self.scheduler.decode_dispatched(plan, WINDOW)
        for seq in plan.decoding:
            assert seq.num_computed_tokens >= len(seq.prompt)
            self._read(seq, seq.num_computed_tokens, seq.num_computed_tokens + WINDOW)
            self.scheduler.decode_finished(seq, WINDOW, kept=WINDOW)
        self.blocks_read += len(plan.blocks)
        return plan

    def run(self, *prompts, **how):
        """Read prompts together, and say how many tokens each skipped."""
        seqs = [self.add(prompt, **how) for prompt in prompts]
        while any(seq.num_computed_tokens < len(seq.prompt) for seq in seqs):
            self.step()
        for seq in seqs:
            self.scheduler.remove(seq)
        return [seq.num_cached_tokens for seq in seqs]

    def _read(self, seq, begin, end):
        def text(length):
            return seq.cache_salt, seq.prompt[:length], length > len(seq.prompt) and (seq, length)

        assert not begin or self.rows[seq.slot] == text(begin)
        for index, start in enumerate(range(0, end, BLOCK)):
            page = seq.pages[index]
            if start < begin:
                assert self.pages[page] == text(min(start + BLOCK, begin))
            if start + BLOCK > begin:
                assert index >= len(seq.cached_blocks)
                self.pages[page] = text(min(start + BLOCK, end))
        self.rows[seq.slot] = text(end)
        return text(end)


def prompt(blocks, rest=1):
    return [ord(letter) for letter in blocks for _ in range(BLOCK)] + [0] * rest


REQUESTS = st.tuples(
    st.builds(prompt, st.text("ab", max_size=4), st.integers(0, 2)).filter(bool),
    st.integers(0, 100),
    st.sampled_from([{}, {}, {"cache_salt": "other"}, {"may_use_cache": False}]),
)


@settings(max_examples=300)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=12),
    sizes=st.tuples(st.integers(1, 5), st.integers(6, 14), st.integers(0, 4), st.integers(1, 5)),
    upsets=st.lists(st.tuples(st.sampled_from(["abort", "preempt", None]), st.integers(0, 4))),
)
def test_each_sequence_reads_only_its_own_state_and_nothing_is_lost(requests, sizes, upsets):
    device = Device(*sizes)
    slots, pages, snapshots, blocks = sizes
    scheduler = device.scheduler
    cache = device.scheduler.cache
    ends = {device.add(tokens, **how): len(tokens) + more for tokens, more, how in requests}
    while ends:
        plan = device.step()
        assert bool(plan.blocks) != bool(plan.decoding)
        assert len(plan.blocks) <= blocks
        filed = {*cache.idle, *(block for seq in ends for block in seq.cached_blocks)}
        own = [page for seq in ends for page in seq.pages[len(seq.cached_blocks) :]]
        every_page = [*own, *(block.page for block in filed), *scheduler.pool.free]
        assert sorted(every_page) == list(range(1, pages + 1))
        rows = [seq.slot for seq in scheduler.running] + [
            block.snapshot for block in cache.with_snapshot
        ]
        rows += [*scheduler.free_slots, *cache.free_snapshots]
        assert sorted(rows) == list(range(1, slots + snapshots + 1))
        assert all(seq.may_use_cache or not seq.num_cached_tokens for seq in ends)
        assert all(seq.slot == SCRATCH for seq in scheduler.waiting)

        upset, index = upsets.pop() if upsets else (None, 0)
        if upset:
            seq = scheduler.running[index % len(scheduler.running)]
            scheduler.preempt(seq) if upset == "preempt" else ends.update({seq: 0})
        for seq in [seq for seq, end in ends.items() if seq.num_computed_tokens >= end]:
            scheduler.remove(seq)
            del ends[seq]
    assert scheduler.pool.available == pages


def test_a_long_prompt_stalls_neither_decoding_nor_a_short_prompt():
    device = Device()
    long = device.add([0] * 5000)
    short = device.add([0] * 10)
    assert device.step().blocks == [(long, 0), (short, 0)]
    assert [device.step().decoding for _ in range(4)] == [[short], [], [short], []]


def test_the_youngest_gives_way_and_resumes_first():
    device = Device(slots=2, pages=3)
    oldest, younger, last = (device.add([0] * 50) for _ in range(3))
    while not younger.swapped_out:
        device.step()
    assert (device.scheduler.running, list(device.scheduler.waiting)) == ([oldest], [younger, last])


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
