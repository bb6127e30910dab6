"""`jobwatch run`, the wrapper that reports the runs of any command."""
