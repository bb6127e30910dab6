# yaml-language-server: $schema=jobwatch_exporter/config/config.schema.json
# jobwatch's config. `jobwatch check` validates it, and SIGHUP makes a running exporter reload it.
# Durations look like 90, 90s, 500ms, 1h30m or 2d. ${NAME} in a value comes from the environment.
# To use an example below, delete the # in front of its lines.

# Without this, Redis is at JOBWATCH_REDIS_URL from the environment or the env file, or else on localhost.
# Jobs must report to the same one.
#redis:
#  url: redis://localhost:6379/0

# Any key of a job, other than its name and schedule.
defaults:
  # The time zone of the jobs' scheduler, which may differ from the exporter's.
  timezone: UTC
  # How late a run may start before the job is down.
  grace: 3m

# Jobs that come from `jobwatch register`, `discovery`, Celery or APScheduler need no entry here.
jobs:
  # Report a run with `jobwatch run example -- true`. Delete this job when you have your own.
  - name: example
    cron: "*/5 * * * *"

  # A run may take until the next fire time, unless the job has a timeout. Labels are added to its alerts.
  #- name: backup
  #  cron: "30 2 * * *"
  #  timeout: 2h
  #  min_duration: 5m  # a shorter successful run raises a warning
  #  skip_dates: [2027-12-24..2027-12-26]
  #  failure_threshold: 2
  #  labels: {team: storage}

  # Quartz and Spring cron start with seconds. Shards may also be a count or a list of names.
  #- name: order-sync
  #  cron: "0 0/5 * * * ?"
  #  timezone: Asia/Shanghai
  #  shards: "0=Beijing,1=Shanghai"

  # A fixed period. A disabled job has no state and no alerts.
  #- name: poller
  #  every: 30s
  #  disabled: true

  # A delay from the end of one run to the start of the next. A run may take an hour, unless it has a timeout.
  #- name: drain
  #  fixed_delay: 2s

# Lets jobs report through the exporter, without access to Redis: by curl at /ping/<key>/<name>, or
# from `jobwatch run`, Python and Java with JOBWATCH_URL=http://<exporter>/ping/<key>.
#ping:
#  key: ${JOBWATCH_PING_KEY}

# Discovers jobs from their scheduler, with no change to the jobs.
#discovery:
  # Every CronJob in Kubernetes. Needs the `kubernetes` extra.
#  kubernetes:
#    - namespaces: [shop]
#      kubeconfig: ~/.kube/config  # leave it out in a pod
  # Every job in an ElasticJob registry. Needs the `zookeeper` extra.
#  elasticjob:
#    - servers: localhost:2181
#      namespace: shop
#      timezone: Asia/Shanghai
#      exclude: ["test-*"]

# Queued tasks for `jobwatch supervise`. Needs the `sql` extra, and `kafka` to resend through Kafka.
#pipelines:
#  - name: orders
#    database: postgresql+psycopg://jobwatch@localhost/shop
#    query: SELECT id, stage, items, created_at, updated_at FROM task WHERE stage < 5
#    item_budget: 2s
#    resend:
#      message: SELECT stage, topic, payload FROM task WHERE id = :id
#      kafka: {bootstrap.servers: "localhost:9092"}
