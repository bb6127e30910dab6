"""Formats that reporters and the exporter share. Standard library only, on Python 3.10."""
