"""Pipelines: pipeline.yaml, its bindings, and running it."""
