"""The servers and sample jobs of `jobwatch demo`, all on loopback."""
