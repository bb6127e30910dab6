"""Integrations that publish the jobs of Python schedulers and report their runs."""
