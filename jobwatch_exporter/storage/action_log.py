"""Store operator actions in a sorted set whose scores only increase, so that a reader can fetch only new entries."""

from collections.abc import Iterable, Sequence

import msgspec

from jobwatch_exporter.model.actions import OperatorAction
from jobwatch_exporter.storage import keys
from jobwatch_exporter.storage.connection import RedisConnection

MAX_ACTIONS = 10_000
ACTION_TTL = 800 * 86_400  # seconds: the longest pause, plus the wait for a yearly job's next run

_ADD_ACTIONS_SCRIPT = f"""
local now = redis.call('TIME')[1] * 1000
local score = math.max(now, redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2] or 0)
for index, action in ipairs(ARGV) do
  redis.call('ZADD', KEYS[1], 'NX', string.format('%.0f', score + index), action)
end
-- pcall: an exporter that only restores lost actions may lack the ACL permission for this command.
redis.pcall('ZREMRANGEBYSCORE', KEYS[1], 0, string.format('%.0f', now - {ACTION_TTL * 1000}))
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -{MAX_ACTIONS + 1})
"""


def add_actions(connection: RedisConnection, actions: Iterable[OperatorAction]) -> None:
    """Append `actions` to the log, and trim it to ACTION_TTL and MAX_ACTIONS.

    An action that is already stored keeps its score. Raises one of REDIS_ERRORS.
    """
    connection.client.eval(_ADD_ACTIONS_SCRIPT, 1, keys.ACTIONS, *map(msgspec.json.encode, actions))


def read_actions(connection: RedisConnection, after_score: int = 0) -> tuple[list[OperatorAction], int]:
    """Return the actions with a score above `after_score`, and the `after_score` for the next call."""
    entries = connection.client.zrange(keys.ACTIONS, f"({after_score}", "+inf", byscore=True, withscores=True)
    actions = [action for member, _ in entries if (action := _decode_action(member))]
    return actions, int(entries[-1][1]) if entries else after_score


def remove_actions(connection: RedisConnection, actions: Sequence[OperatorAction]) -> None:
    if actions:
        connection.client.zrem(keys.ACTIONS, *map(msgspec.json.encode, actions))


def _decode_action(member: bytes) -> OperatorAction | None:
    try:
        return msgspec.json.decode(member, type=OperatorAction)
    except ValueError, msgspec.DecodeError:  # a corrupt entry is skipped, so it suppresses no alert
        return None
