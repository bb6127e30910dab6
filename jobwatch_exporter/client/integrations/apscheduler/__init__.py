"""The APScheduler integration."""
