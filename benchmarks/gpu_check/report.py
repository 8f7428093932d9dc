"""Writes each finished stage to the output directory, so that an interruption loses none."""

import json
import time
from pathlib import Path

from benchmarks.gpu_check.scheduler import Job
from finetune.core.metrics_files import read_metrics
from model.formats.json_file import Json

_FILE_NAMES = ("summary.txt", "results.jsonl", "profiles.txt", "tests.log", "stages.log")
# Of a longer output, only the beginning and the end are kept.
_MAX_LOG_CHARACTERS = 100_000
_MAX_SUMMARY_CHARACTERS = 500


class Report:
    """The files `_FILE_NAMES` in `output_directory`, which it replaces.

    Attributes:
        failed_stages: The names of the stages that crashed, timed out or gave a wrong result.
    """

    def __init__(self, output_directory: Path, heading: str) -> None:
        self.failed_stages: list[str] = []
        self._directory = output_directory
        self._throughputs: dict[str, float] = {}
        output_directory.mkdir(parents=True, exist_ok=True)
        for name in _FILE_NAMES:
            (output_directory / name).write_text("")
        self.add_line(heading)

    def add_line(self, line: str) -> None:
        """Print `line`, and append it to the summary."""
        print(line[:_MAX_SUMMARY_CHARACTERS], flush=True)
        self._append("summary.txt", line)

    def add_job(self, job: Job, failure: str | None) -> None:
        """Record the output and the results of `job`. It is a `FinishCallback`."""
        if not job.start_time:
            if not job.name.startswith("warm:"):
                self.add_line(f"{job.name}: {failure}")
            return
        log = job.log_path.read_text(errors="replace")
        last_line = log.strip().rpartition("\n")[2]
        results = read_metrics(job.directory / "results.jsonl")
        if job.name == "tests":
            self._append("tests.log", log)
            results = [{"summary": last_line, "passed": not failure}]
        else:
            if len(log) > _MAX_LOG_CHARACTERS:
                log = f"{log[: _MAX_LOG_CHARACTERS // 2]}\n...\n{log[-_MAX_LOG_CHARACTERS // 2 :]}"
            self._append("stages.log", f"===== {job.name}\n{log}")
        if failure and not (job.name == "tests" and failure != "timed out"):
            detail = "" if failure == "timed out" else f": {last_line}"
            results.append({"summary": failure + detail, "passed": False})
        self._add_results(job, results)

    def add_comparisons(self) -> None:
        """Add each case's speed relative to its faster peer, and to the unmodified `8b` case."""
        for name, throughput in self._throughputs.items():
            peers = [peer for peer in self._throughputs if peer.partition(":")[2] == name]
            if name in ("8b-fp8", "8b-nf4", "8b-dropout") and "8b" in self._throughputs:
                peers = ["8b"]
            if peers:
                best = max(peers, key=self._throughputs.__getitem__)
                self.add_line(f"{name}: {throughput / self._throughputs[best]:.2f}× {best}")

    def _add_results(self, job: Job, results: list[Json]) -> None:
        has_passed = all(result.get("passed", True) for result in results)
        is_warmup = job.name.startswith("warm:")
        if not has_passed and not is_warmup:
            self.failed_stages.append(job.name)
        seconds = time.monotonic() - job.start_time
        self.add_line(f"{job.name}: {'ok' if has_passed else 'FAILED'} in {seconds:.0f} s")
        for result in results:
            self._append("results.jsonl", json.dumps({"stage": job.name} | result))
            is_failure = not result.get("passed", True)
            if is_failure or not is_warmup:
                self.add_line(f"  {'FAILED ' if is_failure else ''}{result['summary']}")
            if "kernels" in result and not is_warmup:
                heading = f"===== {job.name}: {result['summary']}"
                self._append("profiles.txt", "\n".join([heading, *result["kernels"]]))
            if "tokens_per_second" in result and not is_warmup:
                self._throughputs[job.name] = result["tokens_per_second"]

    def _append(self, name: str, text: str) -> None:
        with (self._directory / name).open("a", encoding="utf-8") as file:
            file.write(text + "\n")
