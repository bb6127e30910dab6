"""Discover the CronJobs of a Kubernetes cluster as jobs, and their Jobs as runs."""
