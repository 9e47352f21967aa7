"""How any run ends: `run.json`'s status stays true, and a full device gets a message with the fix."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from t5x_te.backends.devices import is_out_of_memory
from t5x_te.errors import UserError, first_line
from t5x_te.parallel import processes
from t5x_te.reporting.library_log import note_abort_in
from t5x_te.reporting.run_record import RECORD_FILE, update_run_record, write_run_record


@contextlib.contextmanager
def recording(folder: str | Path, metadata: Mapping[str, Any], config_text: str, **on_failure: Any) -> Iterator[None]:
    """Process 0 writes `run.json` and `config.gin`, and notes a failure of the block, which notes any other end.

    `on_failure` is noted with a failure, as it stands by then.
    """
    note_abort_in(Path(folder) / RECORD_FILE)
    if not processes.is_main():
        yield
        return

    def note(status: str = "failed") -> None:
        with contextlib.suppress(OSError, UserError):  # The failure may be a full disk.
            update_run_record(folder, status=status, **on_failure)

    write_run_record(folder, metadata, config_text)
    try:
        with processes.on_abort(note):
            yield
    except BaseException as error:
        note("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        raise


@contextlib.contextmanager
def explaining_memory(fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"The device ran out of memory ({first_line(error)}). {fix}") from error
