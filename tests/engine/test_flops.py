"""Model FLOPs utilization (MFU) and the profiler."""

import math

import finetune
from tests.support import runs


def test_steps_report_mfu_and_can_be_profiled(config):
    result = finetune.train(config, profile_steps=[2])
    assert all(
        0 < mfu < 1 and math.isfinite(mfu) for mfu in runs.read_column(result.run_dir, "mfu")
    )
    assert "aten::mm" in (result.run_dir / "logs/trace_step_2.json").read_text()
