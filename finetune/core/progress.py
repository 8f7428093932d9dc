"""Progress bars for a terminal and for a notebook."""

import html
import sys
import time
from typing import Protocol

# Each update is a message to the browser, and Jupyter limits their rate.
_NOTEBOOK_INTERVAL_SECONDS = 0.25


class ProgressBar(Protocol):
    """Visible from its construction until `close`."""

    def show_step(self, step: int, text: str) -> None:
        """Show `step` as complete, with `text` beside the bar."""

    def print_line(self, text: str) -> None:
        """Print `text` without overwriting the bar."""

    def close(self) -> None:
        """Leave the bar at its last step."""


def open_progress_bar(step: int, total_steps: int) -> ProgressBar | None:
    """Return a bar at `step`, or None if standard output is a file or a pipe."""
    if type(sys.stdout).__module__.startswith(("ipykernel.", "google.colab.")):
        return _NotebookProgressBar(step, total_steps)
    return _TerminalProgressBar(step, total_steps) if sys.stdout.isatty() else None


class _TerminalProgressBar:
    def __init__(self, step: int, total_steps: int) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        self._bar = Progress(BarColumn(20), TextColumn("{task.description}"), auto_refresh=False)
        self._task_id = self._bar.add_task(
            f"step {step}/{total_steps}", total=total_steps, completed=step
        )
        self._bar.start()

    def show_step(self, step: int, text: str) -> None:
        self._bar.update(self._task_id, completed=step, description=text, refresh=True)

    def print_line(self, text: str) -> None:
        self._bar.console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def close(self) -> None:
        self._bar.stop()


class _NotebookProgressBar:
    """One output that is updated in place. It needs no widget extension, and is saved as HTML."""

    def __init__(self, step: int, total_steps: int) -> None:
        from IPython.display import display

        self._step, self._total_steps = step, total_steps
        self._text = f"step {step}/{total_steps}"
        self._update_time = 0.0
        self._handle = display(self._render_output(), raw=True, display_id=True)

    def show_step(self, step: int, text: str) -> None:
        self._step, self._text = step, text
        if time.monotonic() - self._update_time >= _NOTEBOOK_INTERVAL_SECONDS:
            self._update_output()

    def print_line(self, text: str) -> None:
        print(text, flush=True)

    def close(self) -> None:
        self._update_output()

    def _update_output(self) -> None:
        self._update_time = time.monotonic()
        self._handle.update(self._render_output(), raw=True)

    def _render_output(self) -> dict[str, str]:
        bar = f'<progress value="{self._step}" max="{self._total_steps}"></progress>'
        label = f'<code style="white-space: pre">{html.escape(self._text)}</code>'
        return {"text/plain": self._text, "text/html": f"{bar} {label}"}
