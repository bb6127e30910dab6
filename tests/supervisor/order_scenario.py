"""Orders in a real database, and simulated workers that also consume the resent messages."""

from collections import defaultdict, deque
from datetime import UTC, datetime

from sqlalchemy import bindparam, create_engine, text

from tests.supervisor.harness import KEYS, SupervisorHarness

DATABASE_KINDS = ["postgresql", "mariadb", "sqlite"]
QUERY = "SELECT id, stage, items, created_at, updated_at FROM orders WHERE stage <> 'done'"
MESSAGE = "SELECT stage, 'work' AS topic, payload FROM orders WHERE id = :id"
DELETE_LINES = "DELETE FROM order_line WHERE order_id = :id"
CLEANUP = {"cleanup": {"stages": {"pack": DELETE_LINES}}}
TIME_TYPES = {"postgresql": "TIMESTAMPTZ", "mysql": "DATETIME(6)", "sqlite": "TEXT"}


class OrderScenario(SupervisorHarness):
    """A harness with the default settings: 2 s per item, 180 s of grace, and a poll every 5 s."""

    def __init__(self, url, directory, redis_url, client, stack):
        super().__init__(directory, redis_url, stack, url, QUERY, MESSAGE)
        self.engine = create_engine(url)
        stack.callback(self.engine.dispose)
        self.queues = defaultdict(deque)  # the messages that wait for a worker, by stage
        self.resends = []  # (time, id)
        self.active_supervisor = None
        self._client = client
        self.create_tables(TIME_TYPES[self.engine.dialect.name])

    def create_tables(self, time_type):
        self.execute_sql("DROP TABLE IF EXISTS order_line")
        self.execute_sql("DROP TABLE IF EXISTS orders")
        self.execute_sql(
            "CREATE TABLE orders (id VARCHAR(40) PRIMARY KEY, stage VARCHAR(20), items INT,"
            f" payload TEXT, created_at {time_type}, updated_at {time_type})"
        )
        self.execute_sql("CREATE TABLE order_line (order_id VARCHAR(40))")
        self._time_type = time_type

    def execute_sql(self, statement, **values):
        with self.engine.begin() as connection:
            list_parameters = [bindparam(name, expanding=True) for name, value in values.items() if type(value) is list]
            result = connection.execute(text(statement).bindparams(*list_parameters), values)
            return result.scalars().all() if result.returns_rows else None

    def get_column_timestamp(self, age=0):
        """Return the time `age` seconds ago, in the format of the table's timestamp columns."""
        epoch = self.get_time() - age
        if self._time_type in ("BIGINT", "FLOAT8"):
            return round(epoch * 1000) if self._time_type == "BIGINT" else epoch
        timestamp = datetime.fromtimestamp(epoch, UTC)
        return str(timestamp if self._time_type == "TIMESTAMPTZ" else timestamp.replace(tzinfo=None))

    def start_supervisor(self, resend=(), **settings):
        """Replace the active supervisor with a new one, and poll once."""
        if self.active_supervisor:
            self.active_supervisor.close()
            self._client.delete(KEYS.lease)
        self.write_config(resend, **settings)
        self.active_supervisor = self.create_supervisor()
        self.summary = self.poll(self.active_supervisor, self.elapsed)

    def create_orders(self, order_ids, stage="pack", *, is_lost=False, items=1, age=0):
        order_ids = [str(order_id) for order_id in order_ids]
        now = self.get_column_timestamp(age)
        values = ", ".join(
            f"('{order_id}', '{stage}', {items}, '{order_id}', '{now}', '{now}')" for order_id in order_ids
        )
        with self.engine.begin() as connection:
            connection.exec_driver_sql(f"INSERT INTO orders VALUES {values}")
        if not is_lost:
            self.queues[stage] += order_ids

    def move_orders(self, order_ids, stage):
        statement = "UPDATE orders SET stage = :stage, updated_at = :now WHERE id IN :ids"
        self.execute_sql(statement, stage=stage, now=self.get_column_timestamp(), ids=list(map(str, order_ids)))

    def consume_messages(self, message_count, stage="pack", poison_ids=()):
        """Consume up to `message_count` messages of `stage`, and finish their orders except `poison_ids`."""
        queue = self.queues[stage]
        consumed_ids = [queue.popleft() for _ in range(min(message_count, len(queue)))]
        if finished_ids := [order_id for order_id in consumed_ids if order_id not in poison_ids]:
            self.move_orders(finished_ids, "done")

    def run_until(self, end_time, before_poll=None, step=5):
        """Poll every `step` seconds until `end_time`, calling `before_poll` first. Return the summaries by time."""
        summaries = {}
        for elapsed in range(self.elapsed + step, end_time + 1, step):
            self.elapsed = elapsed
            if before_poll:
                before_poll()
            summaries[self.elapsed] = self.summary = self.poll(self.active_supervisor, self.elapsed)
            for _, fields in self._client.xrange("work"):
                _, order_id, stage = fields[b"jobwatch-idempotency-key"].decode().split(":")
                self.queues[stage].append(order_id)
                self.resends.append((self.elapsed, order_id))
            self._client.xtrim("work", maxlen=0, approximate=False)
        return summaries

    def get_open_orders(self):
        return self.execute_sql("SELECT id FROM orders WHERE stage <> 'done' ORDER BY id")

    def add_lines(self, order_id, line_count=1):
        self.execute_sql("INSERT INTO order_line VALUES " + ", ".join([f"('{order_id}')"] * line_count))

    def count_lines(self):
        return self.execute_sql("SELECT count(*) FROM order_line")[0]
