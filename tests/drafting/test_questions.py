"""What the data leaves open disables a step, and what a draft writes has no cell's value."""

from datetime import date, timedelta
from random import Random

import pytest
from click.testing import CliRunner
from drafting import invented

from suture.cli.root import suture
from suture.core.errors import SutureError

pytestmark = pytest.mark.slow


def people(count=40):
    random = Random(5)
    born = (date(1930, 1, 1) + timedelta(random.randrange(25_000)) for _ in range(count))
    return [{"pid": f"P{7 * n:04}", "b": day, "s": random.choice("MF")} for n, day in enumerate(born)]


def rows(**makers):
    """Two dated rows for each person. A column is given as the values to choose from, or as a function of the row."""
    random, made = Random(6), []
    for person in people() * 2:
        made.append(row := {"pid": person["pid"], "day": date(2020, 1, 1) + timedelta(random.randrange(900))})
        for name, make in makers.items():
            row[name] = make(row) if callable(make) else random.choice(make)
    return made


def test_tables_that_would_give_wrong_rows_are_not_loaded(drafted):
    diagnoses = rows(c=invented.ICD10)
    source = {
        "a": people(),
        "original": [row | {"text": f"The code {row['c']}"} for row in diagnoses],
        "claims": [row | {"amount": 100 + n} for n, row in enumerate(diagnoses)],
        "orders": rows(c=list(invented.DRUGS), state=["completed", "completed", "Cancelled"]),
        "operations": rows(c=["J45.9", "W37.1", "H01.2", "T20.2"]),
        "family_history": rows(c=["E11.2", "Z82.4"]),
        "unclear": [row | {"day": f"0{1 + n % 4}/0{5 + n % 3}/2021"} for n, row in enumerate(rows(c=["2345-7"]))],
        "cover": rows(plan=["K1", "K2", "K3"], name=lambda row: f"Insurer number {row['plan']}"),
    }
    site = drafted(source)
    asked = {step: question.text for question in site.draft.questions for step in question.steps}
    assert site.disabled == source.keys() - {"a", "original"}
    assert "Do the rows of `claims` repeat those of `original`?" in asked["claims"]
    assert "`orders.state` marks some rows as cancelled" in asked["orders"]
    assert "another system that looks alike" in asked["operations"]
    assert "happen, and to the patient" in asked["family_history"]
    assert "Does the day or the month come first in `unclear.day`?" in asked["unclear"]
    assert "Are the rows of `cover` clinical events" in asked["cover"]
    assert {table for table, fates in site.run().items() if fates["loaded"]} == {"a", "original"}


def test_a_flag_is_asked_about_whatever_its_name(drafted):
    def some(mark, otherwise=""):
        return [mark, *[otherwise] * 7]

    def table(year, **more):
        return [row | {"day": row["day"] - timedelta(1000 * year)} for row in rows(c=invented.ICD10, **more)]

    source = {
        "a": [row | {"f": "Qq" if n < 3 else "Zz"} for n, row in enumerate(people())],
        "marked": table(0, f=some("Qq"), g=["Qq", "Zz", "Jj"]),
        "dated": table(1, f=some("2024-05-06", "9999-12-31")),
        "plain": table(2, same=["Qq"], empty=[""], chapter=lambda row: row["c"] < "J", many=range(1000)),
    }
    site = drafted(source)
    asked = [question.text for question in site.draft.questions if "mark rows as deleted" in question.text]
    assert [text.split("`")[1] for text in asked] == ["a", "dated", "marked"]
    assert "`f` (2 values, the rarest in 7%)" in asked[0] and "`f` (a date in " in asked[1]
    assert "`f` (a mark in " in asked[2] and "`g` (3 values, " in asked[2]
    written = (site.folder / "pipeline.yaml").read_text("utf-8")
    assert not site.disabled and "a mark in" in written and not any(cell in written for cell in ("Qq", "Zz", "2024-"))


def test_a_flag_that_is_too_rare_for_the_sample_is_asked_about(drafted, monkeypatch):
    monkeypatch.setattr("suture.drafting.evidence.SAMPLE_ROWS", 200)
    events = rows(c=invented.ICD10, f=[0], g=[0]) * 50
    events[5] = events[5] | {"f": 1}
    assert "It may be `f` (differs in under 1% of the rows)." in drafted({"a": people(), "b": events}).questions


def test_a_named_flag_of_the_persons_or_of_a_parent_disables_the_step(drafted):
    orders = [row | {"order_no": f"O{n}"} for n, row in enumerate(rows(deleted=[0, 0, 1]))]
    lines = [{"order_no": row["order_no"], "c": code} for row in orders for code in invented.ICD10[:2]]
    site = drafted({"a": people(), "orders": orders, "lines": lines})
    assert "lines" in site.disabled and "`orders.deleted` marks some rows" in site.questions
    site = drafted({"a": [row | {"deleted": int(n < 3)} for n, row in enumerate(people())]})
    assert "people" in site.disabled and "`a.deleted` marks some rows" in site.questions


def test_local_numbers_are_not_taken_for_the_codes_that_they_equal(drafted):
    """The vocabulary has every one of these numbers as a code, of CPT4 or of CVX."""
    names = {"50912": "Kreatinin", "50971": "Kalium", "50983": "Natrium", "51006": "Harnstoff", "51222": "Hb gesamt"}
    random = Random(7)
    labs = rows(
        c=list(names),
        name=lambda row: names[row["c"]],
        position=range(1, 30),
        v=lambda row: round(int(row["c"][-2:]) * random.uniform(0.9, 1.1), 1),
        u=["mmol/L"],
    )
    site = drafted({"a": people(), "b": labs})
    assert not site.draft.questions
    pipeline = (site.folder / "pipeline.yaml").read_text("utf-8")
    assert "code: c\n      vocabulary: Local b\n      label: name\n" in pipeline
    assert "value: v\n      unit: u\n      default_table: measurement" in pipeline


@pytest.mark.parametrize(("name", "male"), [("geslacht", "m"), ("sexo", "v"), ("s", None)])
def test_initials_that_differ_by_language_need_the_language(drafted, name, male):
    persons = [{"pid": row["pid"], "dob": row["b"], name: row["s"].replace("F", "V")} for row in people()]
    site = drafted({"a": persons})
    assert site.disabled == (set() if male else {"sex"})
    assert (f"WHEN '{male}' THEN 8507" if male else "0 AS gender_concept_id") in (
        site.folder / "scripts/people.sql"
    ).read_text()


def test_a_date_of_registration_is_not_taken_for_the_birth(drafted):
    registered = [row | {"b": date(2012, 1, 1) + timedelta(53 * n)} for n, row in enumerate(people())]
    site = drafted({"a": registered, "b": rows(c=invented.ICD10)})
    assert site.disabled == {"people", "b", "derived"}
    assert "Is `b` of `a` the birth?" in site.questions


def test_each_column_gets_the_role_that_its_values_show(drafted):
    random, loinc = Random(8), {"GLU": "2345-7", "A1C": "4548-4", "XYZ": ""}
    persons = [
        {"n": n + 3, "id": n, "b": f"{row['b']:%Y-%m}", "gender": random.choice("12"), "left": "", "died": ""}
        for n, row in enumerate(people(), 1)
    ]
    for person in persons[:8]:
        person |= {"left": f"2023-02-{10 + person['id']}", "died": f"2023-03-{10 + person['id']}"}
    ids = {row["pid"]: n for n, row in enumerate(people(), 1)}
    problems = rows(c=invented.ICD10, x=lambda row: row["day"] + timedelta(random.randrange(3)))
    results = rows(
        at=lambda row: f"{row['day']} 08:30:00",
        own=list(loinc),
        text=lambda row: f"Test {row['own'].lower()} in blood",
        standard=lambda row: loinc[row["own"]],
        v=lambda row: round(random.uniform(5, 7) * (20 if row["own"] == "GLU" else 1), 1),
        u=["mg/dL"],
    )
    site = drafted(
        {
            "a": persons,
            "genders": [{"code": 1, "word": "Female"}, {"code": 2, "word": "Male"}],
            "b": [row | {"pid": ids[row["pid"]]} for row in problems],
            "c": [row | {"pid": ids[row["pid"]]} for row in results],
        }
    )
    (question,) = site.draft.questions
    assert "It may be `left` (a date in 20%)." in question.text and not site.disabled
    site.run()
    columns = "person_source_value::INT, gender_concept_id, printf('%d-%02d', year_of_birth, month_of_birth)"
    wanted = [(row["id"], {"1": 8532, "2": 8507}[row["gender"]], row["b"]) for row in persons]
    assert site.rows(f"SELECT {columns} FROM person") == wanted
    assert site.rows("SELECT death_date::VARCHAR FROM death") == [(row["died"],) for row in persons[:8]]
    # The day on which a problem was entered is not its end.
    wanted = [(str(ids[row["pid"]]), row["day"], row["c"], None) for row in problems]
    assert site.events("condition_occurrence", "condition_end_date") == sorted(wanted)
    wanted = [(str(ids[r["pid"]]), r["day"], r["standard"] or r["own"], r["at"], r["v"]) for r in results]
    assert site.events("measurement", "measurement_datetime::VARCHAR", "value_as_number") == sorted(wanted)
    assert [code.code for code in site.pipeline.mappings().codes().codes] == ["XYZ"]


@pytest.mark.parametrize("status", ["X", "Deceased"])
def test_a_date_that_only_the_oldest_have_is_a_death_only_if_their_status_says_so(drafted, status):
    left = [row["b"].year < 1950 for row in people()]
    persons = [
        row | {"q": date(2023, 1, 1) + timedelta(n) if left[n] else "", "z": status if left[n] else "Here"}
        for n, row in enumerate(people())
    ]
    site = drafted({"a": persons, "c": rows(c=invented.ICD10)})
    assert "deaths" in {step.name for step in site.draft.steps}
    assert site.disabled == ({"deaths"} if status == "X" else set())
    assert ("They are the older ones" in site.questions) == (status == "X")


@pytest.mark.parametrize("sign", [None, "kinds", "events"])
def test_a_later_date_ends_the_visits_only_where_the_values_show_it(drafted, sign):
    random = Random(9)
    visits = [row | {"v": f"V{n}"} for n, row in enumerate(rows(k=["inpatient", "outpatient"]))]
    for visit in visits:
        days = 0 if sign == "kinds" and visit["k"] == "outpatient" else random.randint(6, 12)
        visit["q"] = visit["day"] + timedelta(days)
    events = [
        {"pid": visit["pid"], "v": visit["v"], "c": random.choice(invented.ICD10), "day": day}
        for visit in visits
        for day in (visit["day"], visit["q"] - timedelta(1) if sign == "events" else visit["day"])
    ]
    site, ends = drafted({"a": people(), "b": visits, "c": events}), "SELECT visit_end_date FROM visit_occurrence"
    assert site.disabled == (set() if sign else {"visit_ends"})
    site.run()
    if not sign:
        assert site.rows(ends) == sorted((visit["day"],) for visit in visits)
        site.edit("pipeline.yaml", "enabled: false", "enabled: true")
        site.run()
    assert site.rows(ends) == sorted((visit["q"],) for visit in visits)


def test_drugs_are_exposures_only_where_something_shows_that_they_were_taken(drafted):
    def drugs(year, **more):
        return [row | {"day": row["day"] - timedelta(1000 * year)} for row in rows(c=list(invented.DRUGS), **more)]

    source = {
        "a": people(),
        "once": drugs(0)[:40],
        "with_effects": drugs(1, e=["Rash", "Hives", "Nausea", "Anaphylaxis"]),
        "again": drugs(2),
        "weighed": drugs(3, u=["mg", "tablet"])[:40],
        "alerts": [{"pid": row["pid"], "day": row["day"], "allergen": row["c"]} for row in drugs(4)],
    }
    site = drafted(source)
    assert site.disabled == {"once", "with_effects"}
    assert "Were the drugs in `once` taken?" in site.questions
    site.run()
    assert (site.count("drug_exposure"), site.count("observation")) == (80 + 40, 80)


def test_a_source_with_only_persons_runs_and_gets_no_false_release_date(drafted):
    site = drafted({"a": people()})
    assert "source_release_date" in " ".join(site.pipeline.run().steps[-1].notes)
    assert (site.count("person"), site.count("cdm_source")) == (40, 0)


def test_a_flat_file_that_is_larger_than_its_sample(drafted, monkeypatch):
    """The sample then has nearly every person only once."""
    monkeypatch.setattr("suture.drafting.evidence.SAMPLE_ROWS", 200)
    parts = [invented.flat_file(seed)["export"] for seed in range(40)]
    export = [row | {"who": f"{row['who']}-{n}"} for n, part in enumerate(parts) for row in part]
    site = drafted({"export": [{"row": f"R{n}"} | row for n, row in enumerate(export)]})
    assert not site.disabled
    assert "SELECT DISTINCT\n    s.who AS person_source_value" in (site.folder / "scripts/people.sql").read_text()


def test_no_file_that_is_shared_has_a_cells_value(drafted):
    source = invented.consultorio()
    site = drafted(source)
    files = [site.folder / "pipeline.yaml", site.folder / "README.md", *(site.folder / "scripts").iterdir()]
    written = " ".join(file.read_text("utf-8") for file in files) + " ".join(map(str, site.draft.summary()))
    cells = {str(cell) for table in source.values() for row in table for cell in row.values()}
    assert len(cells) > 500
    assert [cell for cell in cells if len(cell) > 3 and cell in written] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--source", "wards", "--vocab", "VOCAB"], "no table looks like one of patients"),
        (["--source", "omop", "--vocab", "VOCAB"], "it is already in the OMOP CDM"),
        (["--source", "fhir", "--vocab", "VOCAB"], "Give --template fhir in place of --draft."),
        (["--source", "clinic"], "Give --vocab."),
        (["--vocab", "VOCAB"], "Give --source."),
        (["--source", "clinic", "--vocab", "wards"], "the vocab has no table 'concept'"),
        (["--source", "clinic", "--vocab", "VOCAB", "--template", "synthea"], "Leave out --draft or --template."),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, monkeypatch, vocab, options, message):
    monkeypatch.chdir(tmp_path)
    invented.write(tmp_path / "wards", {"wards": [{"ward": "A", "beds": 12}, {"ward": "B", "beds": 20}]})
    invented.write(tmp_path / "omop", {"person": [{"person_id": 1, "gender_concept_id": 8507, "race_concept_id": 0}]})
    invented.write(tmp_path / "clinic", {"people": people()})
    (tmp_path / "fhir").mkdir()
    (tmp_path / "fhir/Patient.ndjson").write_text('{"resourceType": "Patient", "id": "a", "gender": "male"}\n')
    options = [str(vocab) if option == "VOCAB" else option for option in options]
    result = CliRunner().invoke(suture, ["pipeline", "init", "new", "--draft", *options])
    assert result.exit_code == 1
    assert message in " ".join(result.output.split())
    assert not (tmp_path / "new").exists()


def test_no_file_is_overwritten(drafted, tmp_path):
    script = tmp_path / "pipeline-0" / "scripts" / "people.sql"
    script.parent.mkdir(parents=True)
    script.write_text("-- Mine.")
    with pytest.raises(SutureError, match="this file already exists"):
        drafted({"people": people()})
    assert [file for file in script.parents[1].rglob("*") if file.is_file()] == [script]
    assert script.read_text() == "-- Mine."
