"""Excluded persons leave every table on each engine, including one that cannot delete rows."""

from ids.opting_out import assert_opt_out_reaches_every_table, assert_they_do_not_come_back_unnoticed


def test_an_opt_out_reaches_every_table(engine):
    assert_opt_out_reaches_every_table(engine)
    assert_they_do_not_come_back_unnoticed(engine)
