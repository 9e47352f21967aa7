"""T5X's `DatasetConfig`."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from t5x_te.bundled_files import bundled_root
from t5x_te.config.configurables.fields import fields_for, with_fields_of
from t5x_te.config.configurables.values import as_bool, require_type
from t5x_te.config.user_modules import import_user_module
from t5x_te.data.tensorflow_setup import use_folders
from t5x_te.errors import UserError
from t5x_te.tasks import Mixture, Task, task_by_name
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.mixture import map_tasks

logger = logging.getLogger(__name__)

# What 'auto' stands for wherever nothing fits it to the data, as training does.
_USUAL_LENGTHS = {"inputs": 1024, "targets": 128}
_USUAL_BATCH_SIZE = 8


@dataclasses.dataclass(frozen=True)
class DatasetConfig:
    """A split of a task, as a gin file describes it.

    Attributes:
      mixture_or_task_name: A task, or the name of a built-in or a seqio one.
      split: None is the task's usual split for evaluation.
      validation_fraction: The fraction of `train_split` that is taken from it to be the usual split for evaluation.
      weight_column: Given to every task.
      data_path ... seqio_cache_dirs: Where and how a task that is given by name finds its data.
      dataset_fields: Passed to `Dataset` as they are.
    """

    mixture_or_task_name: Any
    task_feature_lengths: Mapping[str, Any] | None
    split: str | None
    batch_size: int | Literal["auto"]
    shuffle: bool = False
    pack: bool = False
    use_cached: bool = False
    module: str | None = None
    strict: bool = False
    validation_fraction: float | None = None
    train_split: str = "train"
    weight_column: str | int | None = None
    data_path: Any = None
    columns: Mapping[str, str] | None = None
    skip_bad_rows: bool = False
    tfds_data_dir: str | None = None
    seqio_cache_dirs: Sequence[str] = ()
    dataset_fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def dataset(self) -> Dataset:
        task = self._task()
        if (column := self.weight_column) is not None:
            task = map_tasks(lambda task: task.weighted_by(column), task)
        held_out = (
            bool(self.validation_fraction) and self.split in (None, "validation") and self.split != self.train_split
        )
        split = task.default_eval_split if self.split is None else self.split
        if held_out:
            split = self.train_split
        lengths = self.task_feature_lengths
        auto_lengths: tuple[str, ...] = ()
        if isinstance(lengths, Mapping):
            auto_lengths = tuple(feature for feature in _USUAL_LENGTHS if lengths.get(feature) == "auto")
            lengths = {**lengths, **{feature: _USUAL_LENGTHS[feature] for feature in auto_lengths}}
        data = Dataset(
            task=task,
            split=split,
            validation_fraction=(self.validation_fraction or 0) if split == self.train_split else 0,
            held_out=held_out,
            lengths=lengths,
            auto_lengths=auto_lengths,
            batch_size=_USUAL_BATCH_SIZE if self.batch_size == "auto" else self.batch_size,
            auto_batch=self.batch_size == "auto",
            pack=as_bool("PACK", self.pack),
            shuffle=as_bool("DatasetConfig.shuffle", self.shuffle),
            strict=as_bool("STRICT_DATA", self.strict),
            **self.dataset_fields,
        )
        # T5X's run files say "validation" whatever the task, and glue_mnli_v2 has no split of that name.
        if isinstance(self.mixture_or_task_name, str) and isinstance(task, Task):
            split = data.split_of(task)
            if split != data.split:
                logger.info("%s has no split %r; using %r.", task.name, data.split, split)
                return dataclasses.replace(data, split=split)
        return data

    def _task(self) -> Task | Mixture:
        task = self.mixture_or_task_name
        use_folders(self.tfds_data_dir, self.seqio_cache_dirs)
        if self.module:
            import_user_module(self.module, "MIXTURE_OR_TASK_MODULE")
        if isinstance(task, Task | Mixture):
            return task
        if not isinstance(task, str):
            raise UserError(
                f"MIXTURE_OR_TASK_NAME is {task!r}. Give the name of a registered seqio task, or a task such as "
                "@tasks.TextToText()."
            )
        file_options: dict[str, Any] = {
            "columns": self.columns,
            "skip_bad_rows": as_bool("SKIP_BAD_ROWS", self.skip_bad_rows),
        }
        return task_by_name(
            task,
            data_path=self.data_path,
            use_cached=as_bool("USE_CACHED_TASKS", self.use_cached),
            tfds_data_dir=self.tfds_data_dir,
            **{name: value for name, value in file_options.items() if value},
        )


_NOT_FOR_GIN = (
    *("dataset_fields", "task", "lengths", "auto_lengths", "auto_batch"),
    *("held_out", "targets_optional", "other_columns", "resumed", "earlier_rules", "mixture"),
)


@with_fields_of(DatasetConfig, Dataset, except_for=_NOT_FOR_GIN)
def dataset_config(
    mixture_or_task_name: Any,
    task_feature_lengths: Mapping[str, int] | None,
    split: str | None,
    batch_size: int,
    **fields: Any,
) -> DatasetConfig:
    adapted = fields_for(DatasetConfig, fields)
    others = {name: value for name, value in fields.items() if name not in adapted}
    return DatasetConfig(
        mixture_or_task_name, task_feature_lengths, split, batch_size, **adapted, dataset_fields=others
    )


def shipped_path(path: str) -> str:
    """Where a file that comes with the package is, in a checkout or a wheel."""
    return str(bundled_root() / path)


def as_dataset(setting: str, config: Any) -> Dataset:
    return require_type(setting, config, DatasetConfig, "@utils.DatasetConfig()").dataset()


def as_optional_dataset(setting: str, config: Any) -> Dataset | None:
    """As in T5X, a seqio task with nothing to validate on still trains. Any other split must exist."""
    data = None if config is None else as_dataset(setting, config)
    if (
        data
        and data.split == "validation"
        and not any(part.only_task.has_split(data.split) for part in data.subtasks())
    ):
        logger.warning(
            "%s has no split 'validation', so %s is skipped. Set EVAL_SPLIT to use another.", data.task.name, setting
        )
        return None
    return data
