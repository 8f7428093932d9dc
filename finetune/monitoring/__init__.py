"""Monitoring of a run: metrics files, external loggers, the probe and the HTML report."""
