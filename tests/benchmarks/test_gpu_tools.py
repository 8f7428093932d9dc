"""The two tools for the CUDA path: the estimate, and the scheduler of `make gpu-check`."""

import sys
import time

import psutil
import pytest
import torch

from benchmarks.estimate import estimate_case
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.scheduler import Job, run_exclusively, run_in_parallel
from tests.support.ranks import wait_until

_REPORT_SOURCE = "open('{directory}/results.jsonl', 'w').write('{{\"summary\": \"partial\"}}\\n')"
_SOURCES = {
    "hangs": _REPORT_SOURCE + "; print(subprocess.Popen(['sleep', '60']).pid); time.sleep(60)",
    "crashes": "raise MemoryError('no room')",
    "succeeds": _REPORT_SOURCE,
}


@pytest.mark.skipif(not torch.version.cuda, reason="the simulated GPU needs a CUDA build of torch")
def test_simulated_step_has_the_analytic_matmul_time_and_waits_once():
    estimate = estimate_case("8b", {"compile": False}, layer_count=1, warmup_steps=0)
    block_weights = 4096 * (6144 + 4096 + 3 * 14336)
    # The first block's q, k and v need no input gradient, because the embeddings are frozen.
    flops_per_token = 4 * (block_weights + 4096 * 128256) - 2 * 4096 * 6144
    matmuls = [kernel for kernel in estimate["kernels"] if kernel["category"] == "matmul"]
    expected_seconds = 8192 * flops_per_token / 700e12
    assert sum(kernel["seconds"] for kernel in matmuls) == pytest.approx(expected_seconds, rel=0.01)
    assert estimate["synchronization_count"] == 1
    assert estimate["allocated_gib"] * 2**30 > 2 * (block_weights + 2 * 4096 * 128256)


@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_hang_or_crash_loses_no_other_result(tmp_path, is_parallel):
    jobs = []
    for name, source in _SOURCES.items():
        code = "import subprocess, time; " + source.format(directory=tmp_path / name)
        command = [sys.executable, "-Suc", code]
        jobs.append(Job(name, command, tmp_path / name, {}, min_seconds=0, timeout_seconds=2))
    report = Report(tmp_path / "output", "heading")
    if is_parallel:
        run_in_parallel(jobs, 3, time.monotonic() + 2, report.add_job)
    else:
        run_exclusively(jobs, time.monotonic() + 30, report.add_job)
    summary = (tmp_path / "output" / "summary.txt").read_text()
    assert sorted(report.failed_stages) == ["crashes", "hangs"]
    assert "  partial\n  FAILED timed out" in summary
    assert "MemoryError: no room" in summary
    assert "succeeds: ok" in summary
    child_id = int(jobs[0].log_path.read_text())
    wait_until(lambda: _has_exited(child_id), timeout=5)


def _has_exited(process_id):
    try:
        return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
