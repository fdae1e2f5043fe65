import gc
import random
import sys
import threading
import time

import pyarrow as pa
import pytest

from suture.engines.duckdb import DuckDB
from suture.files.batches import in_parallel, regrouped


def test_results_come_in_turn_and_an_error_only_after_those_before_it():
    def items():
        yield from range(20)
        raise OSError

    def slowly(n):
        time.sleep(n % 3 / 1000)
        return n

    results = in_parallel(slowly, items())
    assert [next(results) for _ in range(20)] == list(range(20))
    with pytest.raises(OSError):
        next(results)


def test_little_is_read_ahead():
    items = iter(range(1000))
    assert next(in_parallel(str, items)) == "0"
    assert next(items) < 10


@pytest.fixture
def two_threads():
    gc.collect()
    before = pa.cpu_count()
    pa.set_cpu_count(2)
    yield
    pa.set_cpu_count(before)


def test_an_abandoned_reader_ends_quietly_even_in_its_own_thread(two_threads, monkeypatch):
    complaints, workers, begun, abandoned = [], [], threading.Event(), threading.Event()
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)

    def work(n):
        if n == 1:
            workers.append(threading.current_thread())
            begun.set()
            abandoned.wait(10)
            readers.clear()

    readers = [in_parallel(work, range(9))]
    next(readers[0])
    assert begun.wait(10)
    abandoned.set()
    workers[0].join(10)
    assert (complaints, workers[0].is_alive()) == ([], False)


def test_engines_that_overlap_keep_the_lowest_limit_and_leave_none_behind(two_threads, tmp_path):
    limited, free = DuckDB(tmp_path, threads=1), DuckDB(tmp_path, threads=2)
    limited.close()
    free.close()
    assert pa.cpu_count() == 2
    free, limited = DuckDB(tmp_path, threads=2), DuckDB(tmp_path, "256MB")
    free.close()
    assert pa.cpu_count() == 1
    limited.close()
    assert pa.cpu_count() == 2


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
