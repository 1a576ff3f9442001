"""What one call of a compiled program asks of the host and of the card, from XLA's thunk sequence.

A thunk is one step of the program: a kernel, a copy, a collective, a loop, a conditional, or a
command buffer. A command buffer is launched as one CUDA graph. Outside one, the host has to wait
for the card whenever it needs a conditional's predicate or a loop's condition.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

_LINE = re.compile(r"^( *)(?:(\d+): (k\w+)|\w+:$)", re.MULTILINE)
_COLLECTIVE = re.compile("kAllGather|kAllReduce|kAllToAll|kReduceScatter|kCollective")


@dataclass(frozen=True)
class Schedule:
    """The first three figures are of the whole program, with each loop and branch counted once.

    The others are of a step that takes the cheapest side of every conditional, as a greedy one
    does. Loops are multiplied out, and one whose length depends on the data counts as one turn.
    """

    launches: int
    collectives: int
    branches: int  # Conditionals, and loops of unknown length. With none, all steps are alike.
    graphs: int
    host_syncs: int
    launches_per_step: int


@dataclass
class _Thunk:
    kind: str
    turns: int | None = None  # Of a loop, if the compiler knows them.
    parts: list[list["_Thunk"]] = field(default_factory=list)  # Branches, or condition and body.

    @property
    def launches(self) -> bool:
        """Otherwise it only holds other thunks, or waits for them."""
        return not self.parts and self.kind != "kAsyncDone"


def read_schedule(listing: str, metadata: str, hlo: str) -> Schedule:
    """From XLA's dumps of the thunks after its thunk passes, and the optimised HLO."""
    program = _parse(listing, _trip_counts(metadata, hlo))
    thunks = list(_walk(program))
    collectives = sum(bool(_COLLECTIVE.match(thunk.kind)) for thunk in thunks)
    step = _cost(program, captured=False)
    return Schedule(
        launches=sum(thunk.launches for thunk in thunks) - collectives,
        collectives=collectives,
        branches=sum(x.kind in ("kConditional", "kWhile") and x.turns is None for x in thunks),
        graphs=step["graphs"],
        host_syncs=step["host_syncs"],
        launches_per_step=step["launches"],
    )


def _trip_counts(metadata: str, hlo: str) -> dict[int, int]:
    """By thunk id, for the loops whose length is known."""
    known = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', hlo))
    thunks = re.findall(r'profile_annotation: "(\S+)"\s+thunk_id: (\d+)', metadata)
    return {int(number): int(known[name]) for name, number in thunks if name in known}


def _parse(listing: str, trip_counts: Mapping[int, int]) -> list[_Thunk]:
    """Thunks nest by their indentation, and a label such as `body:` begins a new part."""
    root = _Thunk("kSequential")
    parents = [(-1, root)]
    labelled = False
    for indent, number, kind in _LINE.findall(listing):
        if not kind:
            labelled = True
            continue
        while parents[-1][0] >= len(indent):
            parents.pop()
        parts = parents[-1][1].parts
        if labelled or not parts:
            parts.append([])
        labelled = False
        thunk = _Thunk(kind, trip_counts.get(int(number)))
        parts[-1].append(thunk)
        parents.append((len(indent), thunk))
    return root.parts[0]


def _walk(thunks: list[_Thunk]) -> Iterator[_Thunk]:
    for thunk in thunks:
        yield thunk
        for part in thunk.parts:
            yield from _walk(part)


def _cost(thunks: list[_Thunk], captured: bool) -> Counter[str]:
    return sum((_thunk_cost(thunk, captured) for thunk in thunks), Counter())


def _thunk_cost(thunk: _Thunk, captured: bool) -> Counter[str]:
    is_graph = thunk.kind == "kCommandBuffer"
    parts = [_cost(part, captured or is_graph) for part in thunk.parts]
    sync = Counter(host_syncs=int(not captured))
    if thunk.kind == "kConditional":
        # A branch that does nothing lists no thunks.
        branches = parts if len(parts) > 1 else [Counter()]
        return sync + min(branches, key=lambda cost: cost["launches"])
    if thunk.kind == "kWhile":
        condition, body = parts
        if thunk.turns is not None and not captured:  # The host counts the turns itself.
            return sum([body] * thunk.turns, Counter())
        turns = 1 if thunk.turns is None else thunk.turns
        return sum([condition + sync + body] * turns, condition + sync)
    return sum(parts, Counter(launches=int(thunk.launches), graphs=int(is_graph and not captured)))
