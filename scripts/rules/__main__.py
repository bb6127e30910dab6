"""Write alerts/rules.yml."""

from jobwatch_exporter import resources
from scripts.rules.rules_file import render_rules_yaml

resources.RULES_FILE.write_text(render_rules_yaml())
print(f"wrote {resources.RULES_FILE}")
