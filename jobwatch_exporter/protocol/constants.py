"""Constants that reporters and the exporter must agree on. Durations are seconds."""

FORMAT_VERSION = 1

# With a scrape and a rule evaluation of 15 s each, a killed run alerts within 90 s.
LEASE_DURATION = 60
RENEW_INTERVAL = 10
# While a reporter's connection is open, the exporter renews the leases that the reporter does not. It starts after
# IDLE_THRESHOLD, which gives a dead host's connection time to close. It stops after MAX_IDLE_TIME, because a proxy may
# keep the connection open indefinitely.
IDLE_THRESHOLD = 35
MAX_IDLE_TIME = 3600

DEFAULT_EXIT_WAIT = 10  # how long an exiting process retries its pending reports

MAX_RECENT_OUTCOMES = 32  # in the run record of a shard that has failed lately

MAX_CLOCK_LEAD = 300  # a start time further in the future than this is invalid

# A run ID starts with the ID of the reporting process, which is also in the name of that process's connection.
REPORTER_ID_LENGTH = 8
CONNECTION_PREFIX = "jobwatch-reporter-"

MAX_REPORTS_PER_REQUEST = 100
