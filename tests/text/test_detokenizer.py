import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from rimuru.text.detokenizer import Detokenizer
from rimuru.text.vocabulary import Vocabulary
from tests.support.scripted import BOS, EOS, LIMITS

CRAB = "\N{CRAB}"
BROKEN = "\N{REPLACEMENT CHARACTER}"
HELLO, WORLD, ING, SPECIAL = range(256, 260)


@pytest.fixture(scope="module")
def sentencepiece():
    """Mixtral's kind: a mark stands for the space, and unknown characters fall back to bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁hello", "▁world", "ing"]
    backend = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["</s>"])
    return Vocabulary(backend)


def pieces(vocabulary, tokens, before=()):
    detokenizer = Detokenizer(vocabulary, before)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


tokens = st.lists(st.integers(0, LIMITS.vocab_size - 1) | st.sampled_from(CRAB.encode()), max_size=20)


@given(before=tokens, reply=tokens)
def test_the_pieces_of_any_reply_make_its_whole_text(tokenizer, before, reply):
    vocabulary = tokenizer.vocabulary
    assert "".join(pieces(vocabulary, reply, before)) == vocabulary.decode(reply)


@given(text=st.text(), before=st.text())
def test_fallback_bytes_make_whole_characters(sentencepiece, text, before):
    streamed = pieces(sentencepiece, [WORLD, *text.encode()], [HELLO, *before.encode()])
    assert "".join(streamed) == " world" + text


def test_a_character_waits_for_its_last_byte(tokenizer):
    assert pieces(tokenizer.vocabulary, CRAB.encode()) == ["", "", "", CRAB, ""]
    assert pieces(tokenizer.vocabulary, b"a" + CRAB.encode()[:3]) == ["a", "", "", "", BROKEN]


def test_a_reply_continues_its_prompt_with_a_space(sentencepiece):
    assert pieces(sentencepiece, [WORLD, ING], [HELLO, SPECIAL]) == [" world", "ing", ""]
    assert pieces(sentencepiece, [WORLD, ING]) == ["world", "ing", ""]


def test_a_stray_fallback_byte_loses_no_other_text(sentencepiece):
    reply = [*CRAB.encode(), 0xFF, HELLO, WORLD]
    assert "".join(pieces(sentencepiece, reply)) == f"{CRAB}{BROKEN} hello world"


def test_special_and_padding_tokens_have_no_text(tokenizer):
    assert pieces(tokenizer.vocabulary, [BOS, ord("a"), LIMITS.vocab_size - 1, EOS]) == ["", "a", "", "", ""]


def test_tokens_keep_their_raw_bytes_and_distinct_labels(tokenizer, sentencepiece):
    vocabulary = tokenizer.vocabulary
    assert b"".join(map(vocabulary.raw_bytes, range(256))) == bytes(range(256))
    assert len(set(map(vocabulary.label, range(LIMITS.vocab_size)))) == LIMITS.vocab_size
    assert list(map(vocabulary.label, (256, 259, EOS))) == ["red E", r"bytes:\xf0\x9f", "</s>"]
    assert list(map(sentencepiece.raw_bytes, (0xF0, HELLO, SPECIAL))) == [b"\xf0", b" hello", b"</s>"]


@pytest.mark.parametrize("broken", [b"\x80", b"\xf0\x9f\xa6", BROKEN.encode()])
def test_a_run_of_broken_characters_is_not_held_without_end(tokenizer, broken):
    for length in range(100, 140):
        reply = (broken * length)[:length] + CRAB.encode()
        streamed = pieces(tokenizer.vocabulary, reply)
        assert "".join(streamed) == reply.decode(errors="replace")
        assert max(map(len, streamed)) <= 32
