"""Evaluate the status of a shard. The package is pure: it does no I/O, and takes the time as an argument."""
