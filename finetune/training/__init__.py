"""The training job: preflight, the trainer and its objectives."""
