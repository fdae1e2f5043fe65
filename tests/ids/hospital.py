"""A small hospital whose deliveries change at random, and the checks that its ids keep their meaning."""

import signal
import subprocess
import sys
from collections import Counter
from itertools import count
from random import Random

from pipeline.test_interruptions import KILLER
from steps.coded import vocabulary

PEOPLE_RULES = {
    "person": {
        "people.csv": {
            "person_id_mapping": {"source_field": "mrn", "dest_field": "person_id"},
            "date_mapping": {"source_field": "born", "dest_field": ["birth_datetime"]},
            "concept_mappings": {"mrn": {"*": {"gender_concept_id": [0]}, "original_value": ["person_source_value"]}},
        }
    }
}
WEIGHT_RULES = {
    "observation": {
        "weights.csv": {
            "person_id_mapping": {"source_field": "mrn", "dest_field": "person_id"},
            "date_mapping": {"source_field": "day", "dest_field": ["observation_datetime"]},
            "concept_mappings": {
                "kg": {
                    "*": {"observation_concept_id": [5], "observation_type_concept_id": [32817]},
                    "original_value": ["observation_source_value", "value_as_number"],
                }
            },
        }
    }
}
PEOPLE = """
    INSERT INTO target.person (
        gender_concept_id, year_of_birth, race_concept_id, ethnicity_concept_id, person_source_value
    )
    SELECT 0, CAST(substr(born, 1, 4) AS INTEGER), 0, 0, mrn FROM source.people"""
VISITS = """
    INSERT INTO target.visit_occurrence (
        person_id, visit_concept_id, visit_start_date, visit_end_date, visit_type_concept_id, visit_source_value
    )
    SELECT person_id, 0, CAST(day AS DATE), CAST(day AS DATE), 32817, stay
    FROM source.stays JOIN target.person ON person_source_value = mrn"""
MAPPINGS = """
    INSERT INTO target.source_to_concept_map (
        source_code, source_concept_id, source_vocabulary_id, target_concept_id, target_vocabulary_id,
        valid_start_date, valid_end_date
    ) VALUES ('na', 0, 'Local', {}, 'Std', DATE '1970-01-01', DATE '2099-12-31')"""
LABS = {"from": "source.labs", "code": "code", "vocabulary": "Local", "person": "mrn", "visit": "stay", "start": "day"}
LABS |= {"value": "result", "default_table": "measurement"}
DIAGNOSES = {"from": "source.labs", "code": "finding", "vocabulary": "Std", "person": "mrn", "start": "day"}
DIAGNOSES |= {"default_table": "condition_occurrence"}
# What each table's id stands for, besides its person.
MEANINGS = {
    "person": (),
    "visit_occurrence": ("visit_source_value",),
    "measurement": ("measurement_source_value", "measurement_date"),
    "observation": ("observation_date",),
    "condition_occurrence": ("condition_source_value", "condition_start_date"),
    "condition_era": ("condition_concept_id", "condition_era_start_date"),
    "observation_period": (),
}


class Hospital:
    def __init__(self, seed):
        self._keys = [["stay"], ["mrn", "stay"], []]
        self._random, self._serial = Random(seed), count(1)
        self._has_rules_for_people, self._concept = seed % 2, 0
        self._rows = {"people": [], "stays": [], "labs": [], "weights": []}
        self._gone = []
        for _ in range(5):
            self._admit()

    def _add(self, table, **row):
        self._rows[table].insert(self._random.randint(0, len(self._rows[table])), row)

    def _day(self):
        return f"2020-{self._random.choice([1, 2, 9]):02}-1{self._random.randint(0, 1)}"

    def _admit(self, mrn=None):
        if mrn is None:
            self._add("people", mrn=(mrn := f"H{next(self._serial)}"), born="1970-02-03")
        pick, stay = self._random.choice, f"S{next(self._serial)}"
        self._add("stays", stay=stay, mrn=mrn, day=self._day())
        self._add("weights", mrn=mrn, day=self._day(), kg=next(self._serial))
        for _ in range(3):
            codes = {"code": pick(["na", "k"]), "finding": pick(["cond", "cond2"])}
            self._add("labs", mrn=mrn, stay=stay, day=self._day(), **codes, result=next(self._serial))

    def change(self):
        """Makes the next delivery."""
        random, rows = self._random, self._rows
        for table, row in self._gone if random.random() < 0.5 else ():
            self._add(table, **row)
        mrn = random.choice(rows["people"])["mrn"]
        self._gone = [(table, row) for table, each in rows.items() for row in each if row["mrn"] == mrn]
        for table, row in self._gone:
            rows[table].remove(row)
        self._admit()
        self._admit(random.choice(rows["people"])["mrn"])
        rows["labs"].remove(random.choice(rows["labs"]))
        random.choice(rows["labs"])["result"] = next(self._serial)
        random.choice(rows["weights"])["kg"] = next(self._serial)
        random.shuffle(rows[random.choice(list(rows))])
        self._concept = random.choice([0, 4])
        self._keys.append(self._keys.pop(0))

    def pipeline(self):
        rules = WEIGHT_RULES | PEOPLE_RULES if self._has_rules_for_people else WEIGHT_RULES
        steps = [
            *([] if self._has_rules_for_people else [{"name": "people", "sql": "people.sql"}]),
            {"name": "rules", "rules": "rules.json"},
            {"name": "visits", "sql": "visits.sql"},
            {"name": "mappings", "sql": "mappings.sql"},
            {"name": "labs", "standardise": LABS},
            {"name": "diagnoses", "standardise": DIAGNOSES},
            {"name": "derived", "derive": ["observation_period", "condition_era"]},
        ]
        files = {"people.sql": PEOPLE, "visits.sql": VISITS, "mappings.sql": MAPPINGS.format(self._concept)}
        files["rules.json"] = {"metadata": {"dataset": "ward"}, "cdm": rules}
        for name, rows in self._rows.items():
            lines = [rows[0].keys(), *(map(str, row.values()) for row in rows)]
            files[f"source/{name}.csv"] = "".join(",".join(line) + "\n" for line in lines)
        return {"cdm": "5.4", "sources": {"stays": {"key": self._keys[0]}}, "steps": steps}, files | {
            name: text for name, text in vocabulary().items() if "/" in name
        }


def without_ids(tables):
    """Each table's rows by id, with the source's own ids in place of those of persons and visits."""
    persons = {row["person_id"]: row["person_source_value"] for row in tables["person"]}
    visits = {row["visit_occurrence_id"]: row["visit_source_value"] for row in tables["visit_occurrence"]}

    def plain(name, row):
        named = {"person_id": persons[row["person_id"]], "stay": visits.get(row.get("visit_occurrence_id"))}
        return {key: value for key, value in row.items() if key not in (f"{name}_id", "visit_occurrence_id")} | named

    found = {name: {row[f"{name}_id"]: plain(name, row) for row in tables[name]} for name in MEANINGS}
    assert all(len(found[name]) == len(tables[name]) > 0 for name in MEANINGS)
    return found


def values(rows):
    return Counter(tuple(sorted(row.items())) for row in rows.values())


def kill_a_run(site, seed, spark=None):
    """Runs the site's pipeline in another process, which kills itself at a moment that the seed chooses."""
    register = "suture.pipeline.ids.register:IdRegister"
    moments = [(f"{register}.write", 1), (f"{register}.settle", 1), (f"{register}.write", 3), (f"{register}.open", 1)]
    where, times = moments[seed % len(moments)]
    (site.folder / "suture.local.yaml").write_text("source: source\nvocab: vocab\n")
    arguments = [site.folder, site.options().target, where, str(times), *filter(None, [spark])]
    assert subprocess.run([sys.executable, "-c", KILLER, *arguments]).returncode == -signal.SIGKILL


class History:
    """Every meaning that each id has had."""

    def __init__(self):
        self._meanings, self._last = {}, {}

    def check(self, tables):
        for name, rows in (now := without_ids(tables)).items():
            meanings = {id_: tuple(row[key] for key in ("person_id", *MEANINGS[name])) for id_, row in rows.items()}
            given = {id_: meaning for (table, id_), meaning in self._meanings.items() if table == name}
            for id_, meaning in meanings.items():
                assert self._meanings.setdefault((name, id_), meaning) == meaning, name
            # A new id is given only when every earlier id of that meaning is in use.
            new = {meaning for id_, meaning in meanings.items() if id_ not in given}
            assert not new & {meaning for id_, meaning in given.items() if id_ not in rows}, name
            before, counts = self._last.get(name, {}), values(rows)
            for id_, row in before.items():
                if counts[tuple(sorted(row.items()))] == 1 == list(before.values()).count(row):
                    assert name == "condition_occurrence" or rows.get(id_) == row, name
        self._last = now
        return now
