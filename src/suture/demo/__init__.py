"""`suture demo`: a synthetic hospital extract, converted and checked."""

from suture.demo.run import report_demo, run_demo

__all__ = ["report_demo", "run_demo"]
