"""The batch model with nothing around it, in one process: plain_batches.py MODEL SOURCE TARGET."""

import itertools
import runpy
import sys

import duckdb
import pyarrow as pa

if __name__ == "__main__":
    model, source, target = sys.argv[1:]
    reading = duckdb.connect().sql("FROM query_table(?)", params=[source]).to_arrow_reader(100_000)
    batches = runpy.run_path(model)["recode"](reading)
    first = next(batches)
    with duckdb.connect(target) as database:
        database.register("given", pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], batches)))
        database.execute("CREATE TABLE recoded AS FROM given")
