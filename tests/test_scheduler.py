"""The scheduler and the prefix cache, with no model."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax.engine.scheduler.scheduler import Scheduler
from mtp_jax.engine.scheduler.sequence import Seat
from mtp_jax.limits import BLOCK, SCRATCH

WINDOW = 4


class Device:
    """In place of numbers, its pages and rows hold the text that they were computed from."""

    def __init__(self, slots=4, pages=100, snapshots=0, blocks=2):
        self.scheduler = Scheduler(slots, pages, snapshots, blocks, self)
        self.pages = {}
        self.rows = {}
        self.blocks_read = 0

    def add(self, prompt, **how):
        self.scheduler.add(seat := Seat(prompt, **how))
        return seat

    def move_in(self, seat):
        if seat.swapped:
            self.rows[seat.slot], saved = seat.swapped
            self.pages |= list(zip(seat.pages, saved, strict=False))[len(seat.shared) :]
        seat.swapped = None

    def move_out(self, seat):
        seat.swapped = self.rows.get(seat.slot), [self.pages.get(page) for page in seat.pages]

    def restore(self, seat, snapshot):
        self.rows[seat.slot] = self.rows[snapshot]

    def step(self):
        plan = self.scheduler.plan(WINDOW)
        for (seat, start), snapshot in zip(plan.blocks, plan.snapshots, strict=True):
            assert start == seat.length
            self.rows[snapshot] = self._read(seat, min(start + BLOCK, len(seat.prompt)))
        for seat in plan.decoding:
            assert seat.length >= len(seat.prompt)
            self._read(seat, seat.length + WINDOW)
        self.scheduler.file(plan)
        self.blocks_read += len(plan.blocks)
        return plan

    def run(self, *prompts, **how):
        """Read prompts together, and say how many tokens each skipped."""
        seats = [self.add(prompt, **how) for prompt in prompts]
        while any(seat.length < len(seat.prompt) for seat in seats):
            self.step()
        for seat in seats:
            self.scheduler.remove(seat)
        return [seat.skipped for seat in seats]

    def _read(self, seat, end):
        def text(length):
            return seat.salt, seat.prompt[:length], length > len(seat.prompt) and (seat, length)

        assert not seat.length or self.rows[seat.slot] == text(seat.length)
        for index, start in enumerate(range(0, end, BLOCK)):
            page = seat.pages[index]
            if start < seat.length:
                assert self.pages[page] == text(min(start + BLOCK, seat.length))
            if start + BLOCK > seat.length:
                assert index >= len(seat.shared)
                self.pages[page] = text(min(start + BLOCK, end))
        seat.length = end
        self.rows[seat.slot] = text(end)
        return text(end)


def prompt(blocks, rest=1):
    return [ord(letter) for letter in blocks for _ in range(BLOCK)] + [0] * rest


REQUESTS = st.tuples(
    st.builds(prompt, st.text("ab", max_size=4), st.integers(0, 2)).filter(bool),
    st.integers(0, 100),
    st.sampled_from([{}, {}, {"salt": "other"}, {"may_skip": False}]),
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
        filed = {*cache.idle, *(block for seat in ends for block in seat.shared)}
        own = [page for seat in ends for page in seat.pages[len(seat.shared) :]]
        every_page = [*own, *(block.page for block in filed), *scheduler.pool.free]
        assert sorted(every_page) == list(range(1, pages + 1))
        rows = [seat.slot for seat in scheduler.running] + [block.snapshot for block in cache.saved]
        rows += [*scheduler.free_slots, *cache.free_snapshots]
        assert sorted(rows) == list(range(1, slots + snapshots + 1))
        assert all(seat.may_skip or not seat.skipped for seat in ends)
        assert all(seat.slot == SCRATCH for seat in scheduler.waiting)

        upset, index = upsets.pop() if upsets else (None, 0)
        if upset:
            seat = scheduler.running[index % len(scheduler.running)]
            scheduler.preempt(seat) if upset == "preempt" else ends.update({seat: 0})
        for seat in [seat for seat, end in ends.items() if seat.length >= end]:
            scheduler.remove(seat)
            del ends[seat]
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
    while not younger.swapped:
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
