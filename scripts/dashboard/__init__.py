"""The generator of the Grafana dashboard. Run `python -m scripts.dashboard` after changing this package."""

import warnings

# The dashboard uses the classic model, because Grafana before 12 cannot load version 2.
warnings.filterwarnings("ignore", "Prefer using dashboardv2", DeprecationWarning)
