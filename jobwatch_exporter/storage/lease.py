"""Leader election through a Redis key that one process holds at a time."""

import secrets

from jobwatch_exporter.storage.connection import RedisConnection

# The scripts use only GET, SET and TIME, on one key, to work under the documented ACLs and on a Cluster. They are
# sent in full with EVAL, so a flushed script cache has no effect.
#
# The key holds "TOKEN:RENEWAL_TIME", in epoch milliseconds on Redis's clock, or '' once it is released. A key's expiry
# is absolute, so setting that clock back would extend a dead holder's lease by as much. A renewal time in the future
# therefore counts as expired. A value with no renewal time, which an older supervisor writes, lasts until its expiry.
_READ_HOLDER_SCRIPT = """
local MAX_CLOCK_SKEW_MS = 1000
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
local value = redis.call('GET', KEYS[1]) or ''
local holder, renewed_at_ms = string.match(value, '^(.*):(%d+)$')
holder = holder or value
"""

# Acquires or renews the lease, or else returns nil from the script, so code appended to it runs only for the holder.
# KEYS[1] must be `Lease.key`, and ARGV[1] and ARGV[2] must be `Lease.script_arguments`.
# A Redis that is out of memory rejects a script only at its first write, so this SET also guards the appended writes.
FENCING_SCRIPT_PREFIX = (
    _READ_HOLDER_SCRIPT
    + """
local is_expired = holder == '' or (renewed_at_ms and tonumber(renewed_at_ms) > now_ms + MAX_CLOCK_SKEW_MS)
if holder ~= ARGV[1] and not is_expired then return false end
redis.call('SET', KEYS[1], string.format('%s:%.0f', ARGV[1], now_ms), 'PX', ARGV[2])
"""
)
_ACQUIRE_SCRIPT = FENCING_SCRIPT_PREFIX + "return 1"
# SET stands in for DEL, which the ACLs do not allow.
_RELEASE_SCRIPT = _READ_HOLDER_SCRIPT + "if holder == ARGV[1] then redis.call('SET', KEYS[1], '', 'PX', 1) end"


class Lease:
    """One candidate's claim to the Redis key `key`, which expires `duration_seconds` after its last renewal.

    The lease can be lost at any time after `acquire` returns, for example while the process is suspended. A write that
    only the holder may make must be in a script that starts with `FENCING_SCRIPT_PREFIX`.
    """

    def __init__(self, key: str, duration_seconds: float) -> None:
        self.key = key
        self.duration_seconds = duration_seconds
        self.token = secrets.token_hex(8)

    @property
    def script_arguments(self) -> tuple[str, int]:
        """The first two arguments of a script that starts with `FENCING_SCRIPT_PREFIX`."""
        return self.token, max(1, round(self.duration_seconds * 1000))

    def acquire(self, connection: RedisConnection) -> bool:
        """Acquire or renew the lease. Return False if another candidate holds it. Raise any of `REDIS_ERRORS`."""
        return bool(connection.client.eval(_ACQUIRE_SCRIPT, 1, self.key, *self.script_arguments))

    def release(self, connection: RedisConnection) -> None:
        """Free the lease immediately, if this candidate holds it. Raise any of `REDIS_ERRORS`."""
        connection.client.eval(_RELEASE_SCRIPT, 1, self.key, self.token)
