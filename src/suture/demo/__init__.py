"""`suture demo`: a synthetic hospital extract, converted."""

from suture.demo.run import run_demo

__all__ = ["run_demo"]
