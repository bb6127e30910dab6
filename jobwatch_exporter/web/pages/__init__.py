"""The HTML pages. Each is rendered on the server and loads no external assets."""
