"""Read the job definitions and runs that a scheduler integration has stored in Redis."""

from jobwatch_exporter.discovery.merge import DefinitionMerger
from jobwatch_exporter.storage import job_definitions
from jobwatch_exporter.storage.run_history import read_history


def merge_stored_definitions(connection):
    definition_sets = job_definitions.read_definition_sets(connection, list(job_definitions.read_versions(connection)))
    return DefinitionMerger({}, {}, {}).merge_definitions(definition_sets)


def read_published_jobs(connection):
    """Return the jobs by name, merged as the exporter merges them."""
    return merge_stored_definitions(connection)[0]


def read_published_problems(connection):
    return {problem.job_name: problem.cause for problem in merge_stored_definitions(connection)[1]}


def read_job_runs(connection, name):
    """Return the runs of the job `name`, oldest first."""
    return read_history(connection, name, "")[::-1]


def read_finished_runs(connection, name):
    return [run for run in read_job_runs(connection, name) if run.outcome != "running"]
