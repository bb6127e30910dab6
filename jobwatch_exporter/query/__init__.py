"""Search and run history, read from the snapshot."""
