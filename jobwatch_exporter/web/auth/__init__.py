"""Access control for the pages, the API and the metrics: `--web.config.file`, basic authentication and TLS."""
