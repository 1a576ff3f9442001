"""Counts the launches, CUDA graphs and host syncs of a program, from XLA's thunk sequence.

A thunk is one step of the program: a kernel, a copy, a collective, a loop, a conditional, or a
command buffer. A command buffer is launched as one CUDA graph. Outside one, the host has to wait
for the GPU whenever it needs a conditional's predicate or a loop's condition.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

_LINE = re.compile(r"^( *)(?:(\d+): (k\w+)|\w+:$)", re.MULTILINE)
_KNOWN_LOOP = re.compile(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"')
_COLLECTIVE = re.compile("kAllGather|kAllReduce|kAllToAll|kReduceScatter|kCollective")


@dataclass(frozen=True)
class LaunchCounts:
    """What a compiled program asks of the host and of the GPU.

    The first three counts describe the program's text, with each loop body and branch counted once.
    The others describe one call that takes the cheapest side of every conditional, as a greedy step
    does. A loop counts once per iteration, or once in all if its length depends on the data.
    """

    launches: int
    collectives: int
    branches: int  # Conditionals and loops of unknown length. With none, all calls are alike.
    graphs: int
    host_syncs: int
    launches_per_step: int


@dataclass
class _Thunk:
    kind: str
    trip_count: int | None = None  # The iterations of a loop, if the compiler knows them.
    parts: list[list["_Thunk"]] = field(default_factory=list)  # Branches, or condition and body.

    @property
    def is_launch(self) -> bool:
        """Whether it starts work on the GPU, and does not just hold or wait for other thunks."""
        return not self.parts and self.kind != "kAsyncDone"

    @property
    def is_branch(self) -> bool:
        """Whether what it runs depends on the data."""
        return self.kind in ("kConditional", "kWhile") and self.trip_count is None


def count_launches(listing: str, metadata: str, hlo: str) -> LaunchCounts:
    """Read XLA's dumps of the final thunk sequence and its metadata, and the optimised HLO."""
    program = _parse(listing, _trip_counts(metadata, hlo))
    thunks = list(_walk(program))
    collectives = sum(bool(_COLLECTIVE.match(thunk.kind)) for thunk in thunks)
    step = _cost(program, captured=False)
    return LaunchCounts(
        launches=sum(thunk.is_launch for thunk in thunks) - collectives,
        collectives=collectives,
        branches=sum(thunk.is_branch for thunk in thunks),
        graphs=step["graphs"],
        host_syncs=step["host_syncs"],
        launches_per_step=step["launches"],
    )


def _trip_counts(metadata: str, hlo: str) -> dict[int, int]:
    """Map the thunk id of each loop of known length to its number of iterations."""
    # The line of a Pallas call holds its whole kernel, and is too long for a regular expression.
    loops = (line for line in hlo.split("\n") if "known_trip_count" in line)
    known = dict(_KNOWN_LOOP.findall("\n".join(loops)))
    thunks = re.findall(r'profile_annotation: "(\S+)"\s+thunk_id: (\d+)', metadata)
    return {int(number): int(known[name]) for name, number in thunks if name in known}


def _parse(listing: str, trip_counts: Mapping[int, int]) -> list[_Thunk]:
    """Build the tree of thunks. They nest by indentation, and a label like `body:` opens a part."""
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
    """Count what running `thunks` once takes. They are `captured` if they are in a CUDA graph."""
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
        if thunk.trip_count is not None and not captured:  # The host counts the iterations itself.
            return sum([body] * thunk.trip_count, Counter())
        iterations = 1 if thunk.trip_count is None else thunk.trip_count
        return sum([condition + sync + body] * iterations, condition + sync)
    own = Counter(launches=int(thunk.is_launch), graphs=int(is_graph and not captured))
    return sum(parts, own)
