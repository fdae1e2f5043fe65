import random
import sys
import threading
import time

import pyarrow as pa
import pytest

from suture import resource_limits
from suture.backends.duckdb.engine import DuckDB
from suture.core.plan import Scan
from suture.core.schema import ReadOptions
from suture.readers.batches import in_parallel, regrouped
from suture.readers.formats import delimited
from suture.readers.inputs import open_table


def test_results_come_in_turn_and_an_error_only_after_those_before_it():
    def items():
        yield from range(20)
        raise OSError

    def slowly(n):
        time.sleep(n % 3 / 1000)
        return n

    results = in_parallel(slowly, items(), 2)
    assert [next(results) for _ in range(20)] == list(range(20))
    with pytest.raises(OSError):
        next(results)


def test_little_is_read_ahead():
    items = iter(range(1000))
    assert next(in_parallel(str, items, 64)) == "0"
    assert next(items) < 10


def test_an_abandoned_reader_ends_quietly_even_in_its_own_thread(monkeypatch):
    complaints, workers, begun, abandoned = [], [], threading.Event(), threading.Event()
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)

    def work(n):
        if n == 1:
            workers.append(threading.current_thread())
            begun.set()
            abandoned.wait(10)
            readers.clear()

    readers = [in_parallel(work, range(9), 2)]
    next(readers[0])
    assert begun.wait(10)
    abandoned.set()
    workers[0].join(10)
    assert (complaints, workers[0].is_alive()) == ([], False)


def test_an_engine_that_is_short_of_memory_slows_no_other_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    (tmp_path / "wide.csv").write_text("note\n" + f"{'x' * 99}\n" * 400)
    table, sizes, cores = open_table(tmp_path / "wide.csv", ReadOptions()), [], pa.cpu_count()
    read = table.read
    table.read = lambda *given: (sizes.append(len(batch)) or batch for batch in read(*given))

    def largest_batch(engine):
        sizes.clear()
        engine.stage("staged", "SELECT * FROM given", Scan("given", table, [0]))
        assert engine.fetch("SELECT count(c0) FROM staged") == [(400,)]
        return max(sizes)

    with resource_limits("256MB"):
        limited = DuckDB(tmp_path)
    with limited, DuckDB(tmp_path) as free:
        assert largest_batch(limited) < 20
        assert largest_batch(free) > 20 or cores == 1
        assert pa.cpu_count() == cores


@pytest.mark.parametrize("seed", range(5))
def test_regrouping_keeps_every_row_in_order(seed):
    chance, numbers = random.Random(seed), iter(range(10_000))
    sizes = [chance.choice([0, 1, 7, 10, 35]) for _ in range(30)]
    batches = [pa.record_batch({"n": pa.array([next(numbers) for _ in range(size)], pa.int64())}) for size in sizes]
    *full, last = groups = list(regrouped(batches, 10))
    assert {len(group) for group in full} == {10} and 0 < len(last) <= 10
    assert [n for group in groups for n in group["n"].to_pylist()] == list(range(sum(sizes)))


def test_wide_rows_are_not_gathered_without_bound():
    wide = pa.record_batch({"note": ["x" * 2**20] * 4})
    assert max(map(len, regrouped([wide] * 20, 1000))) <= 20
