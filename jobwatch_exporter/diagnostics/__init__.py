"""The checks and recommendations of `jobwatch check`."""
