"""The bytes that each token adds to a decoded text. Tokenizers differ, so they are found by decoding the token."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from t5x_te.data.vocabulary import Vocabulary

T = TypeVar("T")

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"  # What a decoder gives for a part of a character.

# In the pieces of a byte-level BPE, a printable byte stands for itself, and the others are numbered from U+0100.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_UNPRINTABLE = sorted(set(range(256)).difference(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}


class Spellings(NamedTuple):
    """Each id's UTF-8 bytes. An id that writes no text, such as padding or <unk>, has none in either list.

    Attributes:
      first: At the start of a text, where most decoders drop a leading space.
      later: After other text.
      alphabet: The characters in them, sorted. None if tokens hold parts of characters, and so can write any.
    """

    first: list[bytes]
    later: list[bytes]
    alphabet: str | None


def cached_by_vocabulary(function: Callable[..., T]) -> Callable[..., T]:
    """A small cache that knows the first argument by identity: equal vocabularies may differ in size or in decoding."""

    @functools.lru_cache(maxsize=4)
    def cached(identity: int, *arguments: Any) -> T:
        return function(*arguments)

    return functools.wraps(function)(lambda vocabulary, *others: cached(id(vocabulary), vocabulary, *others))


@cached_by_vocabulary
def spellings_of(vocabulary: Vocabulary) -> Spellings:
    anchor = _ordinary_token(vocabulary)
    anchor_text = vocabulary.decode([anchor])
    unusable = {vocabulary.unk_id, *_changing_what_follows(vocabulary, anchor)}
    first = [b""] * vocabulary.size
    later = [b""] * vocabulary.size
    has_partial_characters = False
    for token, piece in enumerate(vocabulary.pieces):
        joined = vocabulary.decode([anchor, token])
        if token in unusable or not joined.startswith(anchor_text):
            continue
        text = joined.removeprefix(anchor_text)
        if text and (_REPLACEMENT not in text or _REPLACEMENT in piece):
            first[token] = vocabulary.decode([token]).encode()
            later[token] = text.encode()
        elif partial := _partial_characters(piece, text):
            first[token] = partial
            later[token] = partial
            has_partial_characters = True
    if has_partial_characters:
        return Spellings(first, later, None)
    return Spellings(first, later, "".join(sorted(set(b"".join(first + later).decode()))))


def _ordinary_token(vocabulary: Vocabulary) -> int:
    candidates = itertools.chain(vocabulary.encode("a"), range(vocabulary.size))
    return next(token for token in candidates if vocabulary.decode([token]).strip().isalnum())


def _changing_what_follows(vocabulary: Vocabulary, anchor: int) -> list[int]:
    """The added tokens after which the next token is spelt in another way than usual."""
    decode = vocabulary.decode
    usual = decode([anchor, anchor]).removeprefix(decode([anchor]))
    added = (token for token in vocabulary.added_ids if token < vocabulary.size)
    return [token for token in added if decode([anchor, token, anchor]) != decode([anchor, token]) + usual]


def _partial_characters(piece: str, text: str) -> bytes:
    """The bytes of a piece that decodes to `text`, which is empty or has replacement characters. Empty if unknown."""
    if match := _BYTE_PIECE.fullmatch(piece):
        byte = bytes.fromhex(match[1])
        return b"" if byte.isascii() else byte
    if text and _BYTE_OF.keys() >= set(piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return b""
