"""Random rules and dirty data give what the row-by-row reference gives."""

import csv
import io
from datetime import datetime, timedelta
from random import Random

import pytest
from rules.harness import block, read, rule
from rules.reference import DATE_FORMS, EVENTS, Reference

IDS = ["7", "007", "a", "A", "O'Hara", "é", *(f"P{n}" for n in range(10))]
CODES = ["Y", "y", "N", "1", "1.0", "it's", "a,b", 'say "x"', "two\nlines", "µg", "NA", "%"]
NUMBERS = ["75", "1.50", "-0.5", "<5", "NA", ""]
CODED = ["sex", "race", "c1", "c2"]
HEADER = ["id", "born", "seen", "amount", *CODED]
SOURCES = ["patients.csv", "visits.csv", "tests.csv"]


def a_date(chance):
    if chance.random() < 0.25:
        return chance.choice(["", "", "soon", "2021-02-30", "31/04/2020", "2020-01-02 25:00:00"])
    return (datetime(1950, 1, 1) + timedelta(seconds=chance.randrange(2 * 10**9))).strftime(chance.choice(DATE_FORMS))


def a_table(chance):
    """A file's text, and its rows as the reference takes them."""
    text, rows = io.StringIO(), []
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(
        text, delimiter=chance.choice(",;\t|"), lineterminator=chance.choice(["\n", "\r\n"]), quoting=quoting
    )
    writer.writerow(HEADER)
    for n in range(chance.randint(1, 40)):
        # The first row is sound, and settles the order of day and month.
        cells = (
            ["P0", "13/01/1980", "13/01/2020"]
            if n == 0
            else [chance.choice([*IDS, ""]), a_date(chance), a_date(chance)]
        )
        cells += [chance.choice(NUMBERS), *(chance.choice([*CODES, "", "", "Y", "N"]) for _ in CODED)]
        if chance.random() < 0.05:
            writer.writerow(chance.choice([[], [""] * len(HEADER)]))
        line = text.getvalue().count("\n") + 1
        if n and chance.random() < 0.08:
            writer.writerow(chance.choice([[*cells, "more"], ["less", *cells[:3]]]))
            rows.append((line, None))
        elif any(cells):
            writer.writerow(f" {cell}  " if chance.random() < 0.1 else cell for cell in cells)
            rows.append((line, dict(zip(HEADER, cells, strict=True))))
    return text.getvalue(), rows


def terms(chance):
    return {code: chance.randint(1, 999) for code in chance.sample(CODES, chance.choice([1, 1, 3, 8]))}


def v1_rule(chance, table):
    main, start, *ends = EVENTS[table]
    column, prefix = chance.choice(CODED), main.removesuffix("_concept_id")

    def mapped():
        return chance.choice([column, column, *CODED]), chance.choice([terms(chance), terms(chance), 32817])

    optional = {f"{prefix}_source_value": chance.choice([column, "c2"]), f"{prefix}_source_concept_id": mapped()}
    optional |= {f"{prefix}_type_concept_id": mapped()}
    optional |= {ends[0]: chance.choice(["seen", "born"])} if ends else {"value_as_number": "amount"}
    fields = [(main, mapped()), (start, chance.choice(["seen", "seen", "born"]))]
    fields += [field for field in optional.items() if chance.random() < 0.5]
    return rule(chance.choice(SOURCES), **dict(chance.sample(fields, len(fields))))


def v1_rules(chance, tables):
    people = [
        rule("patients.csv", birth_datetime="born", **{f"{p}_concept_id": (c, terms(chance)), f"{p}_source_value": c})
        for p, c in [("gender", "sex"), ("race", "race")] * chance.randint(1, 3)
    ]
    made = {t: people if t == "person" else [v1_rule(chance, t) for _ in range(chance.randint(1, 7))] for t in tables}
    return {table: {f"rule {n}": entry for n, entry in enumerate(entries)} for table, entries in made.items()}


def v2_values(chance, prefix, originals):
    def entry():
        targets = chance.sample([f"{prefix}_concept_id", f"{prefix}_source_concept_id"], chance.choice([0, 1, 2, 2]))
        return {target: [chance.randint(1, 999) for _ in range(chance.choice([1, 1, 2, 3]))] for target in targets}

    values = {code: entry() for code in [*terms(chance), *["*"] * chance.randint(0, 1)]}
    return values | {"original_value": [name for name in originals if chance.random() < 0.7]}


def v2_block(chance, table):
    if table == "person":
        columns = {
            c: v2_values(chance, p, []) | {"original_value": [f"{p}_source_value"]}
            for p, c in [("gender", "sex"), ("race", "race")]
        }
        return block("born", ["birth_datetime"], **columns)
    main, *moments = EVENTS[table]
    prefix = main.removesuffix("_concept_id")
    originals = [f"{prefix}_source_value", *["value_as_number"] * (len(moments) == 1)]
    columns = {
        c: v2_values(chance, prefix, originals[: 1 + (c == "amount")])
        for c in chance.sample([*CODED, "amount"], chance.randint(1, 4))
    }
    return block(chance.choice(["seen", "born"]), moments[: chance.randint(1, 2)], **columns)


def v2_rules(chance, tables):
    sources = {t: SOURCES[:1] if t == "person" else chance.sample(SOURCES, chance.randint(1, 3)) for t in tables}
    return {table: {source: v2_block(chance, table) for source in own} for table, own in sources.items()}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("version", [1, 2])
def test_rows_rejects_and_ledger_equal_the_references(convert, version, seed):
    chance = Random(f"{version} {seed}")
    tables = ["person", *chance.sample(sorted(EVENTS), chance.randint(1, 3))]
    chance.shuffle(tables)
    rules = {"cdm": (v1_rules if version == 1 else v2_rules)(chance, tables)}
    files = {source: a_table(chance) for source in SOURCES}
    expected = Reference(rules, {source: rows for source, (_, rows) in files.items()}, version)

    output = convert(rules, **{source.removesuffix(".csv"): text for source, (text, _) in files.items()})

    for table in tables:
        written = [{name: cell for name, cell in row.items() if cell} for row in read(output.folder / f"{table}.tsv")]
        assert written == expected.rows[table]
    assert output.pick("person_ids", "SOURCE_SUBJECT", "TARGET_SUBJECT") == list(expected.ids.items())
    assert {(f"{name}.csv", line): why.partition(":")[0] for name, line, _, why in output.rejects} == expected.rejects
    for source in expected.sources:
        rows = len(files[source][1])
        loaded, rejected = (sum(name == source for name, _ in places) for places in (expected.loaded, expected.rejects))
        assert output.counts(source.removesuffix(".csv")) == (rows, loaded, rows - loaded - rejected, rejected)
