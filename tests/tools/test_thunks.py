"""Counting graphs, host syncs and launches in XLA's listing of a program."""

from mtp_jax.tools.plan.thunks import LaunchCounts, count_launches

METADATA = 'thunk_info {\n profile_annotation: "while.7"\n thunk_id: 3\n }'
HLO = '%while.7 = (s32[]) while(%tuple), backend_config={"known_trip_count":{"n":"3"}}'
LOOP = """\
000: kCommandBuffer [source | next=003 (1)]
    001: kCustomKernel [source | sink] fusion grid: [1, 1, 1]
    002: kCopy         [source | sink] kCopy
003: kWhile         [prev=000 (1) | sink]
condition:
    004: kCustomKernel [source | sink] compare
  body:
    000: kCommandBuffer [source | next=009 (1)]
        005: kCustomCall  [source | sink] kCustomCall
        006: kConditional [source | sink]
          false_branch:
            007: kCustomKernel [source | sink] wide
            008: kCustomKernel [source | sink] wider
          true_branch:
            012: kCopy [source | sink] kCopy
    009: kConditional   [prev=000 (1) | sink]
      false_branch:
        010: kCustomKernel [source | sink] sampled
      true_branch:
"""
CAPTURED = """\
000: kCommandBuffer [source | sink]
    001: kCustomCall [source | next=002 (1)] kCustomCall
    002: kAsyncStart [prev=001 (1) | next=004 (1)] stream=communication_stream[0], async_id=2
        003: kAllGather [source | sink] kAllGather
    004: kAsyncDone  [source | sink] async_id=2
"""


def test_a_loop_of_known_length_is_multiplied_out():
    assert count_launches(LOOP, METADATA, HLO) == LaunchCounts(
        launches=8, collectives=0, branches=2, graphs=4, host_syncs=3, launches_per_step=8
    )


def test_a_loop_of_unknown_length_waits_for_its_condition():
    assert count_launches(LOOP, METADATA, "") == LaunchCounts(
        launches=8, collectives=0, branches=3, graphs=2, host_syncs=3, launches_per_step=6
    )


def test_a_collective_in_a_graph_costs_no_sync():
    assert count_launches(CAPTURED, "", "") == LaunchCounts(
        launches=1, collectives=1, branches=0, graphs=1, host_syncs=0, launches_per_step=2
    )
