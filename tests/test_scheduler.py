"""The scheduler, with no model."""

from hypothesis import given
from hypothesis import strategies as st

from mtp_jax.engine.limits import SCRATCH
from mtp_jax.engine.scheduler import Scheduler, Seat
from mtp_jax.ops import BLOCK

WINDOW = 4


class Mover:
    def move_in(self, seat):
        seat.swapped = None

    def move_out(self, seat):
        seat.swapped = "its state"


def scheduler_with(lengths, slots=4, pages=100, blocks=2):
    scheduler, seats = Scheduler(slots, pages, blocks, Mover()), [Seat([0] * n) for n in lengths]
    for seat in seats:
        scheduler.add(seat)
    return scheduler, seats


def advance(scheduler):
    plan = scheduler.plan(WINDOW)
    for seat, start in plan.blocks:
        assert start == seat.length
        seat.length = min(start + BLOCK, len(seat.prompt))
        assert seat.length <= len(seat.pages) * BLOCK
    for seat in plan.decoding:
        seat.length += WINDOW
        assert len(seat.prompt) < seat.length <= len(seat.pages) * BLOCK
    return plan


@given(
    requests=st.lists(st.tuples(st.integers(1, 200), st.integers(0, 180)), min_size=1, max_size=12),
    slots=st.integers(1, 5),
    pages=st.integers(6, 14),
    blocks=st.integers(1, 5),
)
def test_every_request_finishes_and_nothing_is_shared_or_lost(requests, slots, pages, blocks):
    scheduler, seats = scheduler_with([length for length, _ in requests], slots, pages, blocks)
    ends = {seat: sum(request) for seat, request in zip(seats, requests, strict=True)}
    while ends:
        plan = advance(scheduler)
        assert bool(plan.blocks) != bool(plan.decoding)
        assert len(plan.blocks) <= blocks
        assert [*scheduler.running, *scheduler.waiting] == list(ends)
        held_slots = [seat.slot for seat in scheduler.running]
        held_pages = [page for seat in ends for page in seat.pages]
        assert sorted([*held_slots, *scheduler.free_slots]) == list(range(1, slots + 1))
        assert sorted([*held_pages, *scheduler.free_pages]) == list(range(1, pages + 1))
        for seat in scheduler.waiting:
            assert seat.slot == SCRATCH
            assert seat.swapped or not seat.length
        for seat in [seat for seat, end in ends.items() if seat.length >= end]:
            scheduler.remove(seat)
            del ends[seat]


def test_a_long_prompt_stalls_neither_decoding_nor_a_short_prompt():
    scheduler, (long, short) = scheduler_with([5000, 10])
    assert advance(scheduler).blocks == [(long, 0), (short, 0)]
    assert [advance(scheduler).decoding for _ in range(4)] == [[short], [], [short], []]
