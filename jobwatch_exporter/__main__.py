"""The entry point of `python -m jobwatch_exporter`."""

import sys

from jobwatch_exporter.launcher import main

sys.exit(main())
