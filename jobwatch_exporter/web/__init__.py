"""The HTTP server: metrics, HTML pages, the JSON API and pings."""
