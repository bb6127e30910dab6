"""A seeded simulation of jobs, operators and disruptions, which test_simulation.py runs.

| Module | Purpose |
|---|---|
| timeline | The ground truth: what each job did, and what happened to Redis and the exporter |
| generator | Generates a random timeline from a seed |
| world | Replays a timeline against a real Redis and a real engine |
| rules | The documented rules for results and states, written independently of the product |
| oracle | Applies the rules to the ground truth |
| invariants | Compares the product with the oracle, and its history with its status |
| features | Names the situations that a timeline contains, to show that the seeds reach each one |
"""
