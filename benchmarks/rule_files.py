"""Rules files of 20,000 rules or so, in the two shapes that real ones take, each with its right counts."""

import csv
import json
import random
from collections import Counter
from pathlib import Path

from benchmarks import workload

ANSWERS = ("never", "rarely", "sometimes", "often", "always", "unsure", "refused", "once", "twice", "daily")


def many_codes(folder: Path, base: Path, rules: int) -> None:
    """The workload in `base`, whose diagnoses are spread over as many codes as it takes to have this many rules."""
    document, truth = workload.rules(), json.loads((base / "truth.json").read_text())
    others = sum(map(len, document["cdm"].values())) - len(workload.DIAGNOSES)
    codes = {f"E{n:05}": 5_000_000 + n for n in range(rules - others)}
    document["cdm"]["condition_occurrence"] = {
        f"code {code}": workload.rule("diagnoses.csv", "code", "condition", "condition_start_datetime", {code: concept})
        for code, concept in codes.items()
    }
    rng, names, counts = random.Random(1), list(codes), Counter[int]()
    (folder / "inputs").mkdir()
    for file in (base / "inputs").iterdir():
        if file.name != "diagnoses.csv":
            (folder / "inputs" / file.name).symlink_to(file)
    header, *rows = _read(base / "inputs" / "diagnoses.csv")
    for row in rows:
        if row[2] in workload.DIAGNOSES:
            row[2] = rng.choice(names)
            counts[codes[row[2]]] += 1
    _write(folder / "inputs" / "diagnoses.csv", [header, *rows])
    _finish(folder, document, truth | {"condition_occurrence": counts})


def many_columns(folder: Path, base: Path, rules: int, respondents: int) -> None:
    """The persons of `base`, and a questionnaire with a rule for each of the ten answers to each question."""
    document, truth = workload.rules(), json.loads((base / "truth.json").read_text())
    questions = [f"q{n:04}" for n in range(rules // len(ANSWERS))]
    concepts = {
        (q, a): 6_000_000 + n * len(ANSWERS) + m for n, q in enumerate(questions) for m, a in enumerate(ANSWERS)
    }
    observations = {
        f"{q} {a}": workload.rule("questionnaire.csv", q, "observation", "observation_datetime", {a: concept})
        for (q, a), concept in concepts.items()
    }
    document["cdm"] = {"person": document["cdm"]["person"], "observation": observations}
    rng, counts, rows = random.Random(1), Counter[int](), [["patient_id", "date", *questions]]
    for person, *_ in _read(base / "inputs" / "patients.csv")[1 : respondents + 1]:
        answers = [rng.choice(ANSWERS) if rng.random() < 0.5 else "" for _ in questions]
        counts.update(concepts[q, a] for q, a in zip(questions, answers, strict=True) if a)
        rows.append([person, rng.choice(workload.DAYS[workload.FIRST_EVENT_DAY :]), *answers])
    (folder / "inputs").mkdir()
    (folder / "inputs" / "patients.csv").symlink_to(base / "inputs" / "patients.csv")
    _write(folder / "inputs" / "questionnaire.csv", rows)
    _finish(folder, document, {"person": truth["person"], "observation": counts})


def _read(path: Path) -> list[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def _write(path: Path, rows: list[list[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _finish(folder: Path, document: object, truth: object) -> None:
    (folder / "rules.json").write_text(json.dumps(document, indent=1))
    (folder / "truth.json").write_text(json.dumps(truth, indent=1))
