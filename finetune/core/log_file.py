"""The `logging` handler that writes a run's `logs/train.log`."""

import logging
import sys
from contextlib import closing, suppress
from pathlib import Path


class LogFileHandler(logging.FileHandler):
    """Appends timestamped lines to `path`, and drops a record that cannot be written.

    The file is open only while a record is written. The handler therefore needs no cleanup, and
    it still writes to `path` after the file has been replaced or deleted.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace", delay=True)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        """Open the file, append `record` and close it. A full disk must not end a run."""
        with suppress(OSError), closing(self):
            Path(self.baseFilename).parent.mkdir(exist_ok=True)
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore I/O errors, for which the base class would print a traceback per record."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)
