"""The evaluation cycle, which publishes an immutable Snapshot of every shard's status."""
