"""The stages of `make gpu-check`, and the scheduler that runs each in its own process."""
