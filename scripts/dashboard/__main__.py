"""Write grafana/dashboards/jobwatch.json."""

from scripts.dashboard.layout import render_dashboard_json
from scripts.dashboard.query_client import DASHBOARD_FILE

DASHBOARD_FILE.write_text(render_dashboard_json())
print(f"wrote {DASHBOARD_FILE}")
