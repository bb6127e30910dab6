"""Loads config.yaml into an immutable `Config`, and reports every error with its file and line.

`yaml_parser` builds a tree with line numbers, `nodes` expands its variables and validates its sections against
`models`, and `loader` combines the files. The resulting types do not depend on pydantic.
"""
