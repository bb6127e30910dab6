"""The generator of alerts/rules.yml. Run `python -m scripts.rules` after changing this package."""
