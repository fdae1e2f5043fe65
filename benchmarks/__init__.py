"""Suture's speed beside its peers'. docs/performance.md has the figures, docs/development.md how to add a suite."""
