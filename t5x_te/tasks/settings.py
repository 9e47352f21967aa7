"""The settings of a `Dataset`, which validate themselves."""

import dataclasses
from collections.abc import Mapping, Sequence

from t5x_te.data.packing import FEATURES
from t5x_te.errors import UserError, require_count, require_number
from t5x_te.tasks.mixture import Mixture, shares_of
from t5x_te.tasks.task import FileTask, Task


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """A split of a task or mixture, and how it is batched.

    Attributes:
      lengths: Tokens of "inputs" and "targets" in a sequence. None, for evaluation and inference, cuts nothing.
      auto_lengths: The features whose length the user has left to us. `lengths` has one for each all the same.
      batch_size: Sequences over all processes.
      auto_batch: The user has left the batch size to us.
      seed: None takes the run's.
      workers: Threads that tokenise. The batches do not depend on it.
      strict: Any truncation, unknown token or changed target is an error, and not only a large share.
      allow_data_loss: No share of those, or of skipped rows, is an error.
      allow_eval_overlap: Held-out examples may be training examples too.
      added_tokens: ADD_TOKENS, for a message that prints a longer list.
      resumed: The run has trained on this data before, so nothing in it is refused now.
      earlier_rules: For a run or folder that began by them: a record's side goes by its own task's inputs alone,
        SQuAD's unanswerable questions are left out, a limit on an evaluation takes the first examples, a column
        `instruction` is ignored, and a list of targets is of references.
      shuffle_buffer_mb: MiB of a seqio task's text that each process shuffles at a time, for each task.
      prefetch: Batches kept ready.
      targets_optional: For prediction: records need no answer.
      other_columns: Examples keep the columns that the task does not read.
      cache_dir: As DATA_CACHE_DIR.
      validation_fraction: The fraction of the split's records that is set aside, as `holding_out` decides.
      held_out: This is that fraction, and not the rest.
      mixture: The one that this is one of the `subtasks` of.
    """

    task: Task | Mixture
    split: str = "train"
    lengths: Mapping[str, int] | None = None
    batch_size: int = 1
    pack: bool = False
    shuffle: bool = True
    seed: int | None = None
    workers: int = 2
    strict: bool = False
    shuffle_buffer_mb: float = 16
    prefetch: int = 4
    targets_optional: bool = False
    other_columns: bool = False
    cache_dir: str = "auto"
    validation_fraction: float = 0
    held_out: bool = False
    auto_lengths: tuple[str, ...] = ()
    auto_batch: bool = False
    allow_data_loss: bool = False
    allow_eval_overlap: bool = False
    added_tokens: Sequence[str] = ()
    resumed: bool = False
    earlier_rules: bool = False
    mixture: Mixture | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.task, Task | Mixture):
            raise UserError(
                f"The task is {self.task!r}. Include one of gin_configs/tasks, or set MIXTURE_OR_TASK_NAME."
            )
        if not isinstance(self.split, str) or not self.split.strip():
            raise UserError(f"The split is {self.split!r}; give its name, such as 'train'.")
        if self.lengths is not None:
            if not isinstance(self.lengths, Mapping) or set(self.lengths) != set(FEATURES):
                raise UserError(f"TASK_FEATURE_LENGTHS is {self.lengths!r}; write {{'inputs': 512, 'targets': 128}}.")
            for feature in FEATURES:
                require_count(f"TASK_FEATURE_LENGTHS[{feature!r}]", self.lengths[feature])
        require_count("BATCH_SIZE", self.batch_size)
        require_count("The data's workers", self.workers, minimum=0)
        require_count("The data's prefetch", self.prefetch, minimum=0)
        require_count("The data's seed", self.seed or 0, minimum=0)
        require_number("shuffle_buffer_mb", self.shuffle_buffer_mb, minimum=0.001)
        if not isinstance(self.cache_dir, str) or not self.cache_dir.strip() or "://" in self.cache_dir:
            raise UserError(f"DATA_CACHE_DIR is {self.cache_dir!r}; set it to a folder on a file system, or 'auto'.")
        require_number("VALIDATION_FRACTION", self.validation_fraction, below=1)
        if self.validation_fraction and not all(isinstance(task, FileTask) for task, _ in shares_of(self.task)):
            raise UserError("VALIDATION_FRACTION is for tasks that read DATA_PATH. Give this one a split of its own.")
        for macro, value in (
            ("ALLOW_DATA_LOSS", self.allow_data_loss),
            ("ALLOW_EVAL_OVERLAP", self.allow_eval_overlap),
        ):
            if value not in (False, True):
                raise UserError(f"{macro} is {value!r}; set it to True or False (or 1 or 0).")
        if self.strict and self.allow_data_loss:
            raise UserError("STRICT_DATA refuses what ALLOW_DATA_LOSS accepts. Set only one of them.")

    @property
    def source_name(self) -> str:
        """Where the data comes from, as the user gave it."""
        return ", ".join(dict.fromkeys(task.source_name for task, _ in shares_of(self.task)))

    @property
    def label(self) -> str:
        """The split, with what `validation_fraction` does to it."""
        if not self.validation_fraction:
            return self.split
        held_out = f"the {100 * self.validation_fraction:g}% held out"
        return f"{held_out} of {self.split}" if self.held_out else f"{self.split} less {held_out}"

    @property
    def fills_sequences(self) -> bool:
        return all(task.fills_sequences for task, _ in shares_of(self.task))

    @property
    def only_task(self) -> Task:
        """The task of one of `subtasks`, which is never a mixture."""
        assert isinstance(self.task, Task), "only for one of `subtasks`"
        return self.task

    def sequence_lengths(self) -> Mapping[str, int]:
        """`lengths`, for the uses that cannot do without them."""
        if self.lengths is None:
            raise UserError("Training needs TASK_FEATURE_LENGTHS, such as {'inputs': 512, 'targets': 128}.")
        return self.lengths
