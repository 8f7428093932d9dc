"""The format of `logs/train.log`, and the console's tolerance of I/O errors."""

import errno
import logging
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from finetune.core.console import Console


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "logs" / "train.log"


def read_messages(log_path):
    """Return the log's text without the timestamp that starts each record."""
    text = log_path.read_text(encoding="utf-8")
    assert re.match(r"\d{4}-", text)
    return re.sub(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", "", text)


def test_messages_are_appended_verbatim_after_a_timestamp(log_path, capsys):
    Console(log_path).log_info("50% of %s\nsecond line")
    Console(log_path).log_to_file("é \udcff")
    assert read_messages(log_path) == "50% of %s\nsecond line\né \\udcff\n"
    assert capsys.readouterr().out == "50% of %s\nsecond line\n"


def test_consoles_write_only_to_their_own_log(log_path, tmp_path, caplog):
    other_path = tmp_path / "other.log"
    consoles = [Console(log_path), Console(other_path), Console(None)]
    with caplog.at_level(logging.DEBUG):
        for index, console in enumerate(consoles):
            console.log_info(f"run {index}")
        logging.getLogger("finetune").error("application")
    assert read_messages(log_path) == "run 0\n"
    assert read_messages(other_path) == "run 1\n"
    assert caplog.messages == ["application"]


def test_log_is_written_when_application_disables_logging(log_path):
    logging.disable(logging.CRITICAL)
    try:
        Console(log_path).log_to_file("message")
    finally:
        logging.disable(logging.NOTSET)
    assert read_messages(log_path) == "message\n"


def test_log_is_closed_between_records_and_recreated_after_deletion(log_path):
    console = Console(log_path)
    console.log_to_file("first")
    assert str(log_path) not in [file.path for file in psutil.Process().open_files()]
    shutil.rmtree(log_path.parent)
    console.log_to_file("second")
    assert read_messages(log_path) == "second\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_full_disk_drops_only_the_failed_record(log_path, capsys):
    log_path.parent.mkdir()
    log_path.symlink_to("/dev/full")
    console = Console(log_path)
    console.log_info("dropped")
    log_path.unlink()
    console.log_info("written")
    assert read_messages(log_path) == "written\n"
    assert capsys.readouterr() == ("dropped\nwritten\n", "")


def test_log_that_cannot_be_opened_is_ignored(log_path, capsys):
    log_path.mkdir(parents=True)
    Console(log_path).log_info("message")
    assert capsys.readouterr() == ("message\n", "")


def test_closed_terminal_is_ignored(log_path, monkeypatch):
    stdout = Mock(encoding="utf-8")
    stdout.write.side_effect = OSError(errno.EIO, "Input/output error")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        Console(log_path).log_info("message")
    assert stdout.write.called
    assert read_messages(log_path) == "message\n"
