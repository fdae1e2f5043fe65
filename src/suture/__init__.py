"""Suture converts health data to the OMOP Common Data Model, and accounts for every row.

Each command is a thin call of a function here. They are imported on first use, which keeps start-up short.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from suture.errors import SutureError
from suture.package import VERSION as __version__

if TYPE_CHECKING:
    from suture.conversion.first_ids import read_first_ids
    from suture.conversion.options import MapOptions
    from suture.conversion.run import MapResult, run_map
    from suture.demo import run_demo
    from suture.display import (
        compare_tables,
        describe_cdm_table,
        flat_rules,
        new_rules,
        read_json,
        read_rows,
        rules_graph,
        source_fields,
    )
    from suture.schema import ReadOptions
    from suture.vocabulary.athena import is_athena, load_vocabulary

__all__ = [
    "MapOptions",
    "MapResult",
    "ReadOptions",
    "SutureError",
    "__version__",
    "compare_tables",
    "describe_cdm_table",
    "flat_rules",
    "is_athena",
    "load_vocabulary",
    "new_rules",
    "read_first_ids",
    "read_json",
    "read_rows",
    "rules_graph",
    "run_demo",
    "run_map",
    "source_fields",
]

_MODULES = {
    "conversion.first_ids": ("read_first_ids",),
    "conversion.options": ("MapOptions",),
    "conversion.run": ("MapResult", "run_map"),
    "demo": ("run_demo",),
    "display": (
        "compare_tables",
        "describe_cdm_table",
        "flat_rules",
        "new_rules",
        "read_json",
        "read_rows",
        "rules_graph",
        "source_fields",
    ),
    "schema": ("ReadOptions",),
    "vocabulary.athena": ("is_athena", "load_vocabulary"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"suture.{module}"), name)
        raise AttributeError(f"module 'suture' has no attribute '{name}'")
