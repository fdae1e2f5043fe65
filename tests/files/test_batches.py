import random
import time

import pyarrow as pa
import pytest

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
