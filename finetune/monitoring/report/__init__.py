"""A run's outcome as text, and a self-contained HTML report of one run or of several."""

from finetune.monitoring.report.outcome import format_outcome
from finetune.monitoring.report.writer import write_report

__all__ = ["format_outcome", "write_report"]
