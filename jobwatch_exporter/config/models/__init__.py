"""The pydantic models of config.yaml, with one module for each section."""
