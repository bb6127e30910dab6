"""Scan crontabs and systemd units for `jobwatch run`, and rewrite them to use it.

An invocation is one `jobwatch run ... --` in a command. A workload is a command whose failure is the job's failure, as
opposed to setup, tests and logging. A skip test is a test, usually of the date, that decides whether the job is due.
"""
