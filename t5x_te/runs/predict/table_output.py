"""`infer`'s output as one table: each row of the input as it was, with its prediction.

Results are saved as for any `OutputFile`. At the job's end the input is read again, and joined to them.
"""

import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from t5x_te.data import text
from t5x_te.data.files import files_in
from t5x_te.data.readers import DataFile, split_extension
from t5x_te.data.records import OTHER_COLUMNS, BadRecord, RawRecord, Record, RecordSource, plain
from t5x_te.data.split import Item, RecordCounts, RecordRange
from t5x_te.errors import UserError
from t5x_te.parallel.watchdog import Heartbeat
from t5x_te.reporting.files import sync, writing
from t5x_te.runs.predict.output import Mark, OutputFile
from t5x_te.runs.predict.tables import Table, write_table
from t5x_te.runs.settings import table_workspace
from t5x_te.tasks.dataset import Dataset
from t5x_te.tasks.pair_task import PairTask
from t5x_te.tasks.task import FileTask

logger = logging.getLogger(__name__)

_ADDED_COLUMNS = {"predict": ("prediction",), "predict_with_aux": ("prediction", "score"), "score": ("score",)}


class TableOutput(OutputFile):
    """Making one writes nothing, and refuses a path or a task that cannot give such a table."""

    def __init__(self, path: Path, data: Dataset, mode: str) -> None:
        super().__init__(path, table_workspace(path))
        if not isinstance(data.task, FileTask) or data.fills_sequences:
            raise UserError(
                f"--output writes a prediction beside each row of a file, but the examples of {data.task.name} are "
                "not such rows. Set INFER_OUTPUT_DIR instead."
            )
        if path.is_dir():
            raise UserError(f"{path} is a folder. Give --output the name of a file.")
        if path.exists() and any(os.path.exists(file) and path.samefile(file) for file in files_in(data.found.sources)):
            raise UserError(f"{path} is an input of this job, and is never replaced. Choose another --output.")
        self._whole = self.workspace / "table.partial"
        self._data = data
        self._task = data.task
        self._added = _ADDED_COLUMNS[mode]

    def _make_whole(self, mark: Mark) -> int:
        columns = list(dict.fromkeys(name for row, _ in self._input_rows() for name in row))
        names = {added: _unused_name(added, columns) for added in self._added}
        for added, name in names.items():
            if name != added:
                logger.info("The input has a column %r, which is kept. The new one is %r.", added, name)
        table = Table([*columns, *names.values()], lambda: self._joined(names), _schema(self._data.found.sources))
        with writing(self.path):
            write_table(table, self._whole, self.path.suffix.lower())
            sync(self._whole)
            return self._whole.stat().st_size

    def _mark_completed(self, is_completed: bool) -> None:
        """The table has no marker beside it."""

    def _input_rows(self) -> Iterator[tuple[Record, Sequence[Item]]]:
        """Each row with the examples that it gives, of which a user's preprocessor may make none or several."""
        split = self._data.records()
        whole = dataclasses.replace(split, keeps=None)
        counts = RecordCounts()
        heartbeat = Heartbeat(f"Writing {self.path}")
        for source in split.sources:
            for raw in source.read(0):
                items = whole.items_of(source, raw, counts)
                heartbeat(f"row {counts.read:,}")
                if split.keeps is None or split.items_of(source, raw, RecordCounts()):
                    yield _columns_of(source, raw), items

    def _joined(self, names: Mapping[str, str]) -> Iterator[Record]:
        with self._partial.open(encoding="utf-8") as file:
            saved = map(json.loads, file)
            for row, items in self._input_rows():
                results = list(itertools.islice(saved, len(items)))
                if not self._are_results_of(items, results):
                    raise self._input_changed()
                yield {**row, **{name: _value(results, added) for added, name in names.items()}}
            if next(saved, None):
                raise self._input_changed()

    def _are_results_of(self, items: Sequence[Item], results: Sequence[Record]) -> bool:
        if self._task.runs_user_code or not isinstance(self._task, PairTask):  # It may make other texts each time.
            return len(items) == len(results)
        return [item.inputs for item in items] == list(map(_inputs_of, results))

    def _input_changed(self) -> UserError:
        return UserError(
            f"{self._data.source_name} changed while it was being predicted, so {self.path} is not written. "
            "Run the command again, with OVERWRITE=True."
        )


def _columns_of(source: RecordSource, raw: RawRecord) -> Record:
    """All of a record's columns, in the file's order. A row that SKIP_BAD_ROWS could not read has none."""
    if isinstance(raw.content, BadRecord):
        return {}
    if isinstance(raw.content, Mapping):
        return raw.content
    try:
        if isinstance(raw.content, str):
            return text.parse_line(raw.content)
        fields = dict(source.parse(raw.content))
    except BadRecord:
        return {}
    others = fields.pop(OTHER_COLUMNS, {})
    return fields | others


def _inputs_of(result: Record) -> str:
    return result["inputs"]["inputs_pretokenized"]


def _value(results: Sequence[Record], column: str) -> Any:
    """None for a row with no inputs, and a list for one that gave several examples."""
    values = [
        result["aux"]["scores"] if column not in result else result[column] for result in results if _inputs_of(result)
    ]
    return values if len(values) > 1 else next(iter(values), None)


def _unused_name(name: str, columns: Sequence[str]) -> str:
    taken = set(map(plain, columns))
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if plain(candidate) not in taken)


def _schema(sources: Sequence[RecordSource]) -> pyarrow.Schema:
    """The types that all the files declare. Empty if they declare none, or differ."""
    first, *others = map(_declared_schema, sources)
    return first if all(first.equals(other) for other in others) else pyarrow.schema([])


def _declared_schema(source: RecordSource) -> pyarrow.Schema:
    file = source.whole if isinstance(source, RecordRange) else source
    file_format = split_extension(file.name)[1]
    if not isinstance(file, DataFile) or file_format not in ("parquet", "arrow"):
        return pyarrow.schema([])
    if file_format == "parquet":
        return pyarrow.parquet.read_schema(file.path)
    with pyarrow.memory_map(str(file.path)) as mapped:
        is_stream = mapped.read_at(6, 0) != b"ARROW1"
        return (pyarrow.ipc.open_stream(mapped) if is_stream else pyarrow.ipc.open_file(mapped)).schema
