"""The records of one task's split: where they are, and which side of VALIDATION_FRACTION each is on."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from t5x_te.data import files
from t5x_te.data.prepared import PreparedFolder, is_prepared
from t5x_te.data.records import RawRecord, Record, RecordSource, Unlabelled
from t5x_te.data.split import Item, Notices, Split
from t5x_te.errors import UserError
from t5x_te.tasks import holding_out
from t5x_te.tasks.settings import DataSettings
from t5x_te.tasks.squad import Squad
from t5x_te.tasks.task import FileTask, Task
from t5x_te.tasks.text_to_text import TextToText


class TaskReader:
    """`settings` are of a single task, never of a mixture."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings
        self.notices = Notices()

    @functools.cached_property
    def folder(self) -> PreparedFolder | None:
        """DATA_PATH, if `prepare` wrote it."""
        task = self.settings.only_task
        if not isinstance(task, FileTask):
            return None
        given = files.paths(task.data_path, self.settings.split.partition("[")[0].partition("+")[0].strip())
        folder = Path(given[0]).expanduser()
        found = next(filter(is_prepared, [folder, folder / task.name]), None)
        return PreparedFolder.open(found) if found and len(given) == 1 else None

    @property
    def prepared(self) -> PreparedFolder | None:
        """`folder`, if it holds this very split as tokens."""
        return self.folder if self.folder and self.folder.manifest.recipe["split"] == self.settings.label else None

    @functools.cached_property
    def task(self) -> Task:
        """The task, reading records as the release did that began the run or prepared the folder."""
        task = self.settings.only_task
        if not isinstance(task, TextToText):
            return task
        if self.settings.earlier_rules:
            return dataclasses.replace(task, ignore_instruction=True, list_targets=task.list_targets or "references")
        if self.folder and self.folder.manifest.earlier_rules:
            return dataclasses.replace(task, ignore_instruction=True)
        return task

    @functools.cached_property
    def found(self) -> files.Found:
        if self.prepared:
            return files.Found([])
        settings = self.settings
        task = self.task
        split = settings.split
        if self.folder and isinstance(task, FileTask):
            task = dataclasses.replace(task, data_path=self.folder.copy_of(settings.label), encoding=None)
            split = "all"
        return task.find(split, settings.lengths, settings.targets_optional, settings.other_columns)

    def records(self, training: bool = False) -> Split:
        settings = self.settings
        if self.prepared and not training:
            raise UserError(
                f"{self.prepared.folder} has {settings.label} only as ids. To evaluate on it, name its files."
            )
        task = self.task
        targets_optional = settings.targets_optional
        sources = self.found.sources
        answerable_only = settings.earlier_rules and isinstance(task, Squad) and not targets_optional
        drops_columns = False
        if self.shared_files:  # Another task decides the side of a record, from columns of its own.
            sources = task.find(settings.split, settings.lengths, targets_optional, True).sources
            assert isinstance(task, FileTask)
            drops_columns = not (settings.other_columns or task.wanted_columns(targets_optional).others)

        def convert(record: Record) -> Sequence[Item]:
            items = task.items(record, targets_optional)
            if answerable_only and not items[0].record["answers"]:
                raise Unlabelled
            return items

        longest = max(64, *(settings.lengths or {"inputs": 512}).values())
        return Split(
            task.name,
            settings.label,
            [source.for_training() if training else source for source in sources],
            convert,
            chunk_size=512 * longest,  # 128 sequences at four characters a token.
            skip_bad_rows=task.skip_bad_rows,
            notices=self.notices,
            may_skip_many=settings.allow_data_loss or settings.resumed,
            keeps=self._is_on_this_side if self._divides_records else None,
            keeps_rows=targets_optional and not task.fills_sequences,
            drops_other_columns=drops_columns,
        )

    @functools.cached_property
    def shared_files(self) -> holding_out.SharedFiles | None:
        settings = self.settings
        if not (settings.mixture and self._divides_records) or settings.earlier_rules:
            return None
        tasks = [task for task, _ in settings.mixture.shares() if task is not settings.task]
        others = [TaskReader(dataclasses.replace(settings, task=task)) for task in tasks]
        readers = [
            holding_out.Reader(other.task, source)
            for other in others
            if other._divides_records
            for source in other.found.sources
        ]
        return holding_out.SharedFiles(settings.only_task, self.found.sources, readers) or None

    @property
    def _divides_records(self) -> bool:
        """A prepared folder has each side by itself."""
        return bool(self.settings.validation_fraction) and not self.folder

    def _is_on_this_side(self, source: RecordSource, record: RawRecord, items: Sequence[Item]) -> bool:
        settings = self.settings
        text = self.shared_files.deciding_text(source, record) if self.shared_files else None
        if text is None:
            text = items[0].inputs if settings.earlier_rules else holding_out.deciding_text(settings.only_task, items)
        return holding_out.is_held_out(text, settings.validation_fraction) == settings.held_out
