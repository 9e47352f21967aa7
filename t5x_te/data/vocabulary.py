"""Text to token ids and back: SentencePiece as seqio uses it, or raw bytes as ByT5 does. See also `tokenizer`."""

import abc
import copy
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from t5x_te import hub
from t5x_te.data.remote import local_path
from t5x_te.errors import UserError, require_count

MODEL_FILE = "spiece.model"

# The public vocabularies by their cloud paths: the hub repository with the same model, and the sentinels it adds.
_PUBLIC_MODELS = {
    "gs://t5-data/vocabs/cc_all.32000/sentencepiece.model": ("google-t5/t5-small", 0),
    "gs://t5-data/vocabs/cc_all.32000.100extra/sentencepiece.model": ("google-t5/t5-small", 100),
    "gs://t5-data/vocabs/mc4.250000.100extra/sentencepiece.model": ("google/mt5-small", 100),
    "gs://t5-data/vocabs/umt5.256000/sentencepiece.model": ("google/umt5-small", 0),
}


class SpecialIds(NamedTuple):
    """The ids that fill a row, end a text, and are the decoder's first input. The defaults are T5's."""

    pad: int = 0
    eos: int = 1
    start: int = 0


T5_IDS = SpecialIds()


class Vocabulary(abc.ABC):
    """A way from text to ids and back. Two are equal if they give the same ids, wherever each came from."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of ids, sentinels included."""

    @property
    @abc.abstractmethod
    def pieces(self) -> list[str]:
        """What each id stands for."""

    @property
    def unk_id(self) -> int | None:
        """The id of unknown text, or None if all text can be spelt."""
        return 2

    @property
    def prefix(self) -> tuple[int, ...]:
        """The ids that open every text, such as CodeT5's <s>."""
        return ()

    @property
    def added_ids(self) -> set[int]:
        """The tokens that are cut out of a text before the rest is tokenised."""
        return set()

    @functools.cached_property
    def special_ids(self) -> SpecialIds:
        return self._own_special_ids()

    @property
    def pad_id(self) -> int:
        return self.special_ids.pad

    @property
    def eos_id(self) -> int:
        return self.special_ids.eos

    def with_special_ids(self, ids: SpecialIds) -> Self:
        """This vocabulary with the ids that a model was trained with, which override its own."""
        stated = copy.copy(self)
        stated.special_ids = ids
        return stated

    def _own_special_ids(self) -> SpecialIds:
        return T5_IDS

    @property
    def closing_id(self) -> int | None:
        """The id with which a tokenizer.json itself closes every text, if it adds one."""
        return None

    def within(self, rows: int) -> Self:
        """This vocabulary for an embedding of so many rows: without any added tokens and sentinels that lie past them.

        Using one of those is then an error. Where ordinary tokens lie past them too, nothing is left out.
        """
        return self

    @property
    @abc.abstractmethod
    def num_sentinels(self) -> int:
        """How many ids are set aside to stand for spans."""

    def sentinels(self, count: int) -> np.ndarray:
        """The ids of <extra_id_0> and those after it. Where they run out, the highest other ids stand in, as in T5."""
        return self.size - 1 - np.arange(count)

    def sentinel(self, index: int) -> int:
        return int(self.sentinels(index + 1)[-1])

    @property
    def digest(self) -> str:
        """Names the content. Saved data positions hold it, so it must never change for a given vocabulary."""
        return self._content_digest + ("" if self.special_ids == T5_IDS else str(list(self.special_ids)))

    @property
    def cache_key(self) -> str:
        """Names the ids that this gives today, which two vocabularies of one `digest` need not share."""
        return self.digest

    @property
    @abc.abstractmethod
    def _content_digest(self) -> str: ...

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of a text, with neither the prefix nor EOS."""

    @abc.abstractmethod
    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`encode` of each text as int32, and faster."""

    def encode_marked(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text as a model takes it: between the prefix and EOS."""
        prefix = np.array(self.prefix, np.int32)
        end = np.array([self.eos_id], np.int32)
        if not self.prefix:
            return [np.concatenate((ids, end)) for ids in self.encode_all(texts)]
        return [np.concatenate((prefix, ids, end)) for ids in self.encode_all(texts)]

    def decode(self, ids: Iterable[int]) -> str:
        """The text up to EOS, without padding. Ids past `size`, as from a padded embedding, count as unknown."""
        kept = ids.tolist() if isinstance(ids, np.ndarray) else [int(i) for i in ids]
        if self.eos_id in kept:
            kept = kept[: kept.index(self.eos_id)]
        size = self.size
        unknown = self.unk_id
        silent = {self.pad_id, *self.prefix}
        known = (i if 0 <= i < size else unknown for i in kept)
        return self._decode([i for i in known if i is not None and i not in silent])

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def save(self, folder: str | Path) -> dict[str, Any]:
        """Writes any files into `folder` and returns the JSON spec that `load_vocabulary` takes."""
        return self._save(Path(folder)) | {"special_ids": list(self.special_ids)}

    @abc.abstractmethod
    def _save(self, folder: Path) -> dict[str, Any]: ...

    def extends(self, other: "Vocabulary") -> bool:
        """Whether every id of `other` means the same here, although the two may split some text differently."""

        def meanings(vocabulary: Vocabulary) -> list[str]:
            return [piece.replace("▁<extra_id_", "<extra_id_") for piece in vocabulary.pieces[: other.size]]

        return meanings(self) == meanings(other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


class ByteVocabulary(Vocabulary):
    """UTF-8 bytes after the three special ids. Without `extra_ids` the highest bytes serve as sentinels, as in ByT5."""

    _FIRST_BYTE = 3

    def __init__(self, extra_ids: int = 0) -> None:
        require_count("ByteVocabulary.extra_ids", extra_ids, minimum=0)
        self.extra_ids = extra_ids

    @property
    def size(self) -> int:
        return self._FIRST_BYTE + 256 + self.extra_ids

    @property
    def num_sentinels(self) -> int:
        return self.extra_ids or 100

    @property
    def pieces(self) -> list[str]:
        sentinels = (f"<extra_id_{number}>" for number in reversed(range(self.extra_ids)))
        return ["<pad>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *sentinels]

    @property
    def _content_digest(self) -> str:
        return f"bytes+{self.extra_ids}"

    def encode(self, text: str) -> list[int]:
        return [byte + self._FIRST_BYTE for byte in text.encode()]

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.add(np.frombuffer(text.encode(), np.uint8), self._FIRST_BYTE, dtype=np.int32) for text in texts]

    def _save(self, folder: Path) -> dict[str, Any]:
        return {"kind": "bytes", "extra_ids": self.extra_ids}

    def _decode(self, ids: list[int]) -> str:
        values = (i - self._FIRST_BYTE for i in ids)
        return bytes(value for value in values if 0 <= value < 256).decode(errors="ignore")

    def __repr__(self) -> str:
        return f"ByteVocabulary(extra_ids={self.extra_ids})"


class SentencePieceVocabulary(Vocabulary):
    """A SentencePiece model as seqio uses it. Nothing is read or downloaded until the first use.

    Args:
      model: A model file, a folder or hub repository with `spiece.model`, a gs:// or s3:// path,
        or the model's bytes.
      extra_ids: Sentinels to add after the model's own pieces. A model that already ends in sentinels gets no more.
      name: What messages call a model that is given as bytes.
    """

    def __init__(self, model: str | Path | bytes, extra_ids: int = 100, name: str = "the SentencePiece model") -> None:
        require_count("SentencePieceVocabulary.extra_ids", extra_ids, minimum=0)
        if not isinstance(model, str | Path | bytes):
            raise UserError(f"The SentencePiece model is {model!r}; give a file or a hub name.")
        self._source = model if isinstance(model, bytes) else str(model)
        self._name = name if isinstance(model, bytes) else str(model)
        self._requested_extra_ids = max(extra_ids, _PUBLIC_MODELS.get(self._name, ("", 0))[1])

    @functools.cached_property
    def model_bytes(self) -> bytes:
        """The model as it was given, without the sentinels added here."""
        return self._source if isinstance(self._source, bytes) else find_model_file(self._source).read_bytes()

    @property
    def extra_ids(self) -> int:
        """How many sentinels were added to `model_bytes`."""
        return self._extended[1]

    @functools.cached_property
    def _extended(self) -> tuple[bytes, int]:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        try:
            model = ModelProto.FromString(self.model_bytes)
        except DecodeError:
            model = ModelProto()
        if not model.pieces:
            raise UserError(f"{self._name} is not a SentencePiece model. Give the file that ends in .model.")
        added = 0 if "<extra_id_" in model.pieces[-1].piece else self._requested_extra_ids
        for index in reversed(range(added)):
            model.pieces.add(piece=f"▁<extra_id_{index}>", score=0.0, type=ModelProto.SentencePiece.USER_DEFINED)
        return model.SerializeToString(), added

    @functools.cached_property
    def _processor(self) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self._extended[0])

    def _own_special_ids(self) -> SpecialIds:
        """The model file's special ids. As in T5X, 0 starts the decoder, and pads if no other id does."""
        pad = max(self._processor.pad_id(), 0)
        eos = self._processor.eos_id()
        if eos in (-1, pad):
            raise UserError(
                f"{self._name} lacks an id for padding or for the end of a text. "
                "Train it with --pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1."
            )
        return SpecialIds(pad, eos, 0)

    @functools.cached_property
    def pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(self.size)))

    @functools.cached_property
    def size(self) -> int:
        return self._processor.get_piece_size()

    @functools.cached_property
    def unk_id(self) -> int:
        return self._processor.unk_id()

    @functools.cached_property
    def num_sentinels(self) -> int:
        return next(i for i in range(self.size) if "<extra_id_" not in self.pieces[-1 - i])

    @functools.cached_property
    def _content_digest(self) -> str:
        """A digest of only what decides the ids."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        model = ModelProto.FromString(self._extended[0])
        rules = model.normalizer_spec
        flags = (rules.add_dummy_prefix, rules.remove_extra_whitespaces, rules.escape_whitespaces)
        pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
        return hashlib.sha256(json.dumps([pieces, flags]).encode() + rules.precompiled_charsmap).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        if hasattr(self._processor, "encode_as_numpy"):  # Older releases make a Python int of every id.
            return self._processor.encode_as_numpy(list(texts), num_threads=1)
        return [np.array(ids, np.int32) for ids in self._processor.encode(list(texts), num_threads=1)]

    def _save(self, folder: Path) -> dict[str, Any]:
        (folder / MODEL_FILE).write_bytes(self.model_bytes)
        return {"kind": "sentencepiece", "file": MODEL_FILE, "extra_ids": self.extra_ids}

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def __repr__(self) -> str:
        return f"SentencePieceVocabulary({self._name!r}, extra_ids={self._requested_extra_ids})"


def public_model(path: str) -> tuple[Path, int] | None:
    """For one of T5's public gs:// paths: a local copy of the model, and how many sentinels that copy lacks."""
    if path not in _PUBLIC_MODELS:
        return None
    vocabulary = SentencePieceVocabulary(path, extra_ids=0)
    return find_model_file(path), vocabulary.extra_ids


def find_model_file(name: str | Path) -> Path:
    name = str(name)
    if name in _PUBLIC_MODELS:
        return _download(_PUBLIC_MODELS[name][0])
    name = local_path(name)
    if "://" in name:
        raise UserError(f"The vocabulary {name} is not on this machine. Copy it to a local file and give that path.")
    path = Path(os.path.expanduser(name))
    for candidate in (path, path / MODEL_FILE):
        if candidate.is_file():
            return candidate
    if not path.exists() and path.suffix != ".model" and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return _download(name)
    raise UserError(f"There is no SentencePiece model at {name}. Give a .model file or a hub name.")


def _download(repository: str) -> Path:
    return hub.cached(repository, MODEL_FILE) or hub.download(repository, MODEL_FILE)
