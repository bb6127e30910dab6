"""Parse and classify shell commands without executing them, for the wrapper and for the crontab tools."""
