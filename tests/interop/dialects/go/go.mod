module jobwatch.test/dialects

go 1.27.4

require (
	github.com/aptible/supercronic v0.2.52
	github.com/robfig/cron/v3 v3.0.1
)
