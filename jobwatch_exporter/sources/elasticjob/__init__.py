"""Discover jobs and runs from an ElasticJob registry in ZooKeeper."""
