"""Imports go one way between modules. `make lint` checks only the layers of packages."""

from graphlib import TopologicalSorter

import grimp

# Each of these is imported inside a function, and leads back to the module that has the function.
KNOWN_CIRCLES = {
    # A backend's package declares its capabilities, and loads its driver only when it is opened.
    ("suture.backends.duckdb", "suture.backends.duckdb.engine"),
    ("suture.backends.duckdb", "suture.backends.duckdb.store"),
    ("suture.backends.registry", "suture.backends.duckdb.engine"),
    ("suture.backends.registry", "suture.backends.other_databases"),
    ("suture.backends.postgres", "suture.backends.postgres.engine"),
    ("suture.backends.spark", "suture.backends.spark.engine"),
    ("suture.backends.spark", "suture.backends.spark.session"),
    ("suture.backends.spark", "suture.backends.spark.store"),
    ("suture.readers.formats.json.files", "suture.readers.formats.json.bundles"),
}


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("suture", exclude_type_checking_imports=True, cache_dir=None)
    imports = {
        module: {
            each for each in graph.find_modules_directly_imported_by(module) if (module, each) not in KNOWN_CIRCLES
        }
        for module in graph.modules
    }
    # A circle raises CycleError, which names its modules.
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
