"""The client that reports runs from inside a job's process."""
