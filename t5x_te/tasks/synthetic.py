"""Random tokens at full length, for measuring speed with no data at hand."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from t5x_te.data.files import Found
from t5x_te.data.index import Index
from t5x_te.data.packing import Pair
from t5x_te.data.records import RawRecord, RawRecords, Record, RecordSource
from t5x_te.data.split import ExampleEncoder, Item
from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import require_count
from t5x_te.tasks.task import Encoded, Lengths, Task, require_task_name

_USUAL_LENGTHS = {"inputs": 512, "targets": 128}


def _seed(split: str, number: int) -> tuple[int, int]:
    return zlib.crc32(f"synthetic {split}".encode()), number


class _Numbers(RecordSource):
    def __init__(self, split: str, count: int, tokens: int) -> None:
        self.name = f"synthetic {split}"
        self.size = count
        self._split = split
        self._tokens = tokens

    def read(self, seed: int) -> RawRecords:
        for number in range(self.size):
            yield RawRecord({"seed": _seed(self._split, number), "tokens": self._tokens}, number + 1)

    def fraction_read(self, records: int, bytes_read: int = 0) -> float | None:
        return records / self.size


class SyntheticIndex(Index):
    """Makes each example from its number, and so stores nothing."""

    digest = "synthetic"
    fills_sequences = True

    def __init__(self, split: str, count: int, encoder: ExampleEncoder) -> None:
        self.count = count
        self._split = split
        self._encoder = encoder

    def load(self, numbers: np.ndarray, seeds: np.ndarray) -> list[Pair]:
        items = [Item(0, _seed(self._split, number)) for number in numbers.tolist()]
        return self._encoder.pairs(items, np.random.default_rng(0))

    def examples_from(self, source: int, record: int) -> range:
        return range(record, self.count)


@dataclasses.dataclass(frozen=True)
class Synthetic(Task):
    """Any split has `num_examples` examples, each always the same."""

    num_examples: int = 65_536
    name: str = "synthetic"
    fills_sequences: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_count("Synthetic.num_examples", self.num_examples)
        require_task_name(self.name)

    def find(self, split: str, lengths: Lengths | None, targets_optional: bool, other_columns: bool) -> Found:
        return Found([_Numbers(split, self.num_examples, sum((lengths or _USUAL_LENGTHS).values()))])

    def items(self, record: Record, targets_optional: bool) -> Sequence[Item]:
        return (Item(4 * record["tokens"], record["seed"]),)

    def encode(
        self, items: Sequence[Item], vocabulary: Vocabulary, lengths: Lengths | None, rng: np.random.Generator
    ) -> list[Encoded]:
        inputs, targets = ((lengths or _USUAL_LENGTHS)[feature] for feature in ("inputs", "targets"))
        pairs: list[Encoded] = []
        for item in items:
            tokens = np.random.default_rng(item.inputs).integers(3, vocabulary.size, inputs + targets, np.int32)
            tokens[inputs - 1] = tokens[-1] = vocabulary.eos_id
            pairs.append((tokens[:inputs], tokens[inputs:]))
        return pairs
