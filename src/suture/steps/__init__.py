"""The kinds of step. Each turns its configuration into a plan, and writes nothing."""
