"""Every Redis key, script and connection."""
