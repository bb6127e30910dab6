"""Scan systemd timers, and generate drop-ins for their services."""
