"""Deliver reports from a detached process, so that a job can exit while the server is unavailable."""
