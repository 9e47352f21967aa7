"""What a loss reads of each example, and an example that has more than one text of inputs and one of targets."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from t5x_te.data.vocabulary import Vocabulary
from t5x_te.errors import UserError

Ids = np.ndarray | Sequence[int]

WEIGHT = "weight"  # The scalar that WEIGHT_COLUMN fills.
RELEVANCE_WORDS = ("true", "false")


@dataclasses.dataclass(frozen=True)
class Fields:
    """The fields that a loss needs beside the inputs. Each is read from the column of its name, or as COLUMNS says.

    Attributes:
      targets: Texts for the decoder. Each is a segment of its own, and all attend to the same inputs.
      scalars: Numbers.
      are_candidates: The texts of `targets` are documents to rank instead. Each goes to the encoder with the query, and
        has a decoder segment of one token.
    """

    targets: tuple[str, ...] = ("targets",)
    scalars: tuple[str, ...] = ()
    are_candidates: bool = False

    def __post_init__(self) -> None:
        for kind in ("targets", "scalars"):
            names = getattr(self, kind)
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
                raise UserError(f"A loss's {kind} are {names!r}; give a tuple of column names, such as ('score',).")
            object.__setattr__(self, kind, tuple(names))
        names = ("inputs", *self.targets, *self.scalars)
        if not self.targets or len(set(names)) < len(names):
            raise UserError(f"A loss reads {', '.join(names)}. It needs a target, and can name no field twice.")
        if self.are_candidates and self.targets != ("positive", "negatives"):
            raise UserError(f"A loss's candidates are {self.targets!r}; they must be ('positive', 'negatives').")

    @property
    def has_several_targets(self) -> bool:
        return len(self.targets) > 1

    @property
    def has_usual_targets(self) -> bool:
        return self.targets == ("targets",)


PAIR = Fields()
PREFERENCE = Fields(("chosen", "rejected"))
RANKING = Fields(("positive", "negatives"), are_candidates=True)


class Compound(NamedTuple):
    """A tokenised example with any fields. It begins as a pair does, so it is measured and packed as one.

    There is one segment of inputs, or one for each segment of targets.

    Attributes:
      inputs, targets: The ids of the segments, one after another.
      target_fields: For each segment of targets, the place of its name in `Fields.targets`, from 0.
      scalars: In the order of `Fields.scalars`.
    """

    inputs: np.ndarray
    targets: np.ndarray
    input_lengths: np.ndarray
    target_lengths: np.ndarray
    target_fields: np.ndarray
    scalars: np.ndarray

    @classmethod
    def of(
        cls,
        inputs: Sequence[Ids],
        targets: Sequence[Ids] | np.ndarray,
        target_fields: Ids | None = None,
        scalars: np.ndarray | Sequence[float] = (),
    ) -> Self:
        """From the ids of each segment. By default, each field has one segment of targets."""
        return cls(
            np.concatenate(inputs),
            np.concatenate(targets),
            np.array([len(ids) for ids in inputs], np.int32),
            np.array([len(ids) for ids in targets], np.int32),
            np.array(range(len(targets)) if target_fields is None else target_fields, np.int32),
            np.array(scalars, np.float32),
        )

    def segments(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The ids of each segment of inputs, and of targets."""
        inputs = np.split(self.inputs, np.cumsum(self.input_lengths[:-1]))
        return inputs, np.split(self.targets, np.cumsum(self.target_lengths[:-1]))

    def pairs(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each segment of targets, after the inputs that it attends to."""
        inputs, targets = self.segments()
        return list(zip(inputs * (len(targets) // len(inputs)), targets, strict=True))


def scalar_feature(name: str) -> str:
    """A scalar's key in a batch."""
    return f"decoder_scalar_{name}"


def relevance_ids(vocabulary: Vocabulary) -> tuple[int, int]:
    """The first tokens of "true" and "false". monoT5's score is the first one's logit less the second's."""
    relevant, irrelevant = (int(ids[0]) for ids in vocabulary.encode_all(RELEVANCE_WORDS))
    if relevant == irrelevant:
        raise UserError(
            "Ranking compares the first tokens of 'true' and 'false', which this vocabulary does not tell apart. "
            "Set ADD_TOKENS = ['true', 'false']."
        )
    return relevant, irrelevant
