"""Fixtures of the training tests."""

import pytest


@pytest.fixture
def skip_run_report(monkeypatch):
    """Do not write each run's `report.html`, which takes longer than a tiny run."""
    monkeypatch.setattr("finetune.training.job.write_report", lambda *_: "")
