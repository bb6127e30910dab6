"""Analyze, name and rewrite the shell command of a crontab line, without executing it."""
