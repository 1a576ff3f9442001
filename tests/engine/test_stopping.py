"""Where an answer ends, and what its text is, cannot depend on where a step ended."""

from itertools import pairwise, product
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtp_jax.text.stream import TextStream
from mtp_jax.text.tokenizer import Tokenizer
from testkit.rig import job
from testkit.tiny import END_OF_TEXT, TURN_END, TURN_START, VOCAB, WORDS

LETTERS = dict.fromkeys([*b"abcdefghxy", *range(256, 256 + len(WORDS))], 30)
WIDE_BYTES = dict.fromkeys("語🙂".encode(), 30)


def assert_text_only_grows(history):
    texts = [result.outputs[0].text for result in history]
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))


def ending_at(rig, offset, end=TURN_END):
    """A job whose answer has `end` at that offset, and not before."""
    for salt in range(200):
        one = job(4, salt, logit_bias={end: 5.0}, max_tokens=8)
        tokens = rig.reference(one).outputs[0].token_ids
        ends = [at for at, token in enumerate(tokens) if token in (TURN_END, END_OF_TEXT)]
        if ends[:1] == [offset] and tokens[offset] == end:
            return one.having(ignore_eos=False)
    raise AssertionError("no seed ends there")


@pytest.mark.parametrize(("offset", "limit"), list(product(range(5), range(1, 7))))
def test_the_first_of_end_token_and_limit_wins(rig, offset, limit):
    (out,) = rig.check([ending_at(rig, offset).having(max_tokens=limit)], 3, k=3)
    assert len(out.token_ids) == min(offset + 1, limit)
    assert (out.finish_reason, out.stop_reason) == ("stop" if offset < limit else "length", None)


@pytest.mark.parametrize("end", [END_OF_TEXT, TURN_END])
def test_both_end_tokens_end_an_answer(rig, end):
    """The config names only one, as Qwen3.5-0.8B's does."""
    (out,) = rig.check([ending_at(rig, 2, end)], 3, k=3)
    assert (out.token_ids[2:], out.finish_reason) == ([end], "stop")


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_token_within_an_accepted_run(rig, keep):
    free = job(5, logit_bias=LETTERS)
    tokens = rig.reference(free).outputs[0].token_ids
    decode = rig.engine.frontend.tokenizer.decode
    for stop in set(tokens):
        one = free.having(stop_token_ids=[stop], include_stop_str_in_output=keep)
        at = tokens.index(stop)
        (out,) = rig.check([one], 3, k=3)
        assert (out.token_ids, out.stop_reason) == (tokens[: at + 1], stop)
        assert out.text == decode(tokens[: at + keep])


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("size", [1, 3, 9])
def test_a_stop_string_ending_at_every_character(rig, size, keep):
    """So it ends at each offset of a step, spans steps, and ends inside tokens."""
    free = job(5, logit_bias=LETTERS, temperature=3.0, max_tokens=14)
    (whole,) = rig.reference(free).outputs
    decode = rig.engine.frontend.tokenizer.decode
    assert len(whole.text) > len(whole.token_ids)
    for start in range(len(whole.text) - size + 1):
        stop = whole.text[start : start + size]
        (out,) = rig.check(
            [free.having(stop=["zz", stop], include_stop_str_in_output=keep)], 3, k=3
        )
        count = next(n for n in range(15) if stop in decode(whole.token_ids[:n]))
        assert out.text == whole.text[: whole.text.index(stop) + size * keep]
        assert (out.token_ids, out.logprobs) == (whole.token_ids[:count], whole.logprobs[:count])
        assert (out.finish_reason, out.stop_reason) == ("stop", stop)
        assert_text_only_grows(rig.history["0"])


def test_a_stop_string_waits_for_min_tokens(rig):
    (out,) = rig.check([job(5, logit_bias={ord("q"): 50}, stop="q", min_tokens=3)], 3, k=3)
    assert (out.text, len(out.token_ids)) == ("qqq", 4)


@pytest.mark.parametrize("limit", range(58, 62))
def test_characters_split_across_steps_and_by_the_limit(rig, limit):
    one = job(5, logit_bias=WIDE_BYTES, temperature=3.0, max_tokens=limit)
    (out,) = rig.check([one], lambda done: done % 3, k=3)
    assert out.text == bytes(out.token_ids).decode(errors="replace")
    assert any(char != "\ufffd" for char in out.text)
    assert_text_only_grows(rig.history["0"])


PIECES = st.sampled_from(
    [list(text.encode()) for text in ["a", "é", "語", "🙂", "\ufffd"]]
    + [[0xF0], [0x9F, 0x99], [0xE8, 0xAA], [TURN_START], [VOCAB - 1]]
)


@given(pieces=st.lists(PIECES, max_size=12), skip=st.booleans())
def test_the_stream_equals_one_decode(rigs, pieces, skip):
    tokenizer = rigs("qwen3_next", "float32").engine.frontend.tokenizer
    tokens = [token for piece in pieces for token in piece]
    spelled = {TURN_START: b"" if skip else b"<|im_start|>", VOCAB - 1: b""}
    data = b"".join(bytes([token]) if token < 256 else spelled[token] for token in tokens)
    stream = TextStream(tokenizer, (), keep_stop=False, skip_special=skip)
    for token in tokens:
        stream.add(token, may_stop=True)
        assert data.decode(errors="replace").startswith(stream.text)
    stream.close()
    assert stream.text == data.decode(errors="replace")


@given(steps=st.lists(st.lists(PIECES, min_size=1, max_size=3), max_size=8), skip=st.booleans())
def test_looking_tokens_up_gives_text_when_the_library_does(rigs, steps, skip):
    tokenizer = rigs("qwen3_next", "float32").engine.frontend.tokenizer
    quick = tokenizer.detokenizer(skip_special=skip)
    with mock.patch.object(tokenizer, "_bytes", {}):
        library = tokenizer.detokenizer(skip_special=skip)
    assert type(quick) is not type(library)
    for pieces in steps:
        tokens = [token for piece in pieces for token in piece]
        for some in (tokens[:1], tokens[1:]):
            assert quick.extend(some) == library.extend(some)
    assert quick.rest() == library.rest()


@pytest.mark.parametrize("stops", [(), ["stop"]])
@pytest.mark.parametrize("byte", [0x80, 0xE8, ord("a")])
def test_no_token_is_decoded_twice_however_long_the_text(rigs, byte, stops):
    tokenizer = Tokenizer(rigs("qwen3_next", "float32").folder)
    stream = TextStream(tokenizer, stops, keep_stop=False, skip_special=True)
    tokenizer._parsed = None  # Only what is cached for each token can be used.
    for _ in range(100_000):
        stream.add(byte, may_stop=True)
    stream.close()
    assert stream.text == bytes([byte] * 100_000).decode(errors="replace")
