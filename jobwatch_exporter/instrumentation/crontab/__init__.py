"""Parse, scan and rewrite crontabs."""
