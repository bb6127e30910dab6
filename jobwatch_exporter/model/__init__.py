"""The immutable domain types that all packages share: jobs, definitions, records and their parsers."""
