"""Run the sources of job definitions, and merge them into one catalogue."""
