"""Invented sources of different shapes. A source is a dict of tables, and a table is a list of dicts."""

import csv
from datetime import date, datetime, timedelta
from random import Random

ICD10 = ["E11.9", "I10", "J45.9", "J18.9"]
DRUGS = {"860975": "Metformina 500 mg", "314076": "Lisinopril 10 mg"}


def write(folder, tables, delimiter=","):
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
    return folder


def read(folder):
    return {file.stem: list(csv.DictReader(file.open(encoding="utf-8"))) for file in sorted(folder.glob("*.csv"))}


def renamed(tables, seed):
    """Gives tables and columns meaningless names and a new order. Also returns each new name's old one."""
    random, old, result = Random(seed), {}, {}

    def new(name):
        while (word := "".join(random.choices("bcdfgjkqvwxz", k=6))) in old:
            pass
        old[word] = name
        return word

    for table, rows in random.sample(list(tables.items()), len(tables)):
        names = {column: new(column) for column in random.sample(list(rows[0]), len(rows[0]))}
        result[new(table)] = [{name: row[column] for column, name in names.items()} for row in rows]
    return result, old


def random_day(random, first_year, last_year):
    return date(first_year, 1, 1) + timedelta(random.randrange(365 * (last_year - first_year + 1)))


def _moment(random, first_year, last_year):
    return datetime.combine(random_day(random, first_year, last_year), datetime.min.time()) + timedelta(
        minutes=random.randrange(1440)
    )


def klinikum(seed=1):
    """A German hospital. Every id counts from 1, the sex is 1 or 2, and diagnoses have neither patient nor date."""
    random, day, moment = Random(seed), "%d.%m.%Y", "%d.%m.%Y %H:%M"
    tests = [("Natrium", 140, "mmol/l"), ("Kalium", 4.2, "mmol/l"), ("Kreatinin", 0.9, "mg/dl"), ("CRP", 25, "mg/l")]
    tests += [("Hämoglobin", 13, "g/dl"), ("Thrombozyten", 250, "/nl")]
    wards = ["Innere Medizin", "Chirurgie", "Neurologie", "Urologie", "Geriatrie", "Orthopädie"]
    patients, cases, diagnoses, labs, deaths, moves = [], [], [], [], [], []
    for patient in range(1, 121):
        born = random_day(random, 1930, 2000)
        patients.append({"Nr": patient, "Geburtsdatum": born.strftime(day), "Geschlecht": random.choice("12")})
        patients[-1]["Kinder"] = random.randrange(4)
        for start in sorted(_moment(random, 2019, 2022) for _ in range(random.randint(1, 5))):
            case, end = len(cases) + 1, start + timedelta(hours=random.randint(2, 200))
            cases.append({"Nr": case, "PatNr": patient, "Art": random.choice(["stationär", "ambulant", "Notfall"])})
            cases[-1] |= {"Aufnahme": start.strftime(moment), "Entlassung": end.strftime(moment)}
            cases[-1] |= {"Alter": start.year - born.year, "Station": random.randint(1, 6)}
            moves.append({"Fall": case, "Am": start.strftime(day), "Station": random.randint(1, 6)})
            for rank, code in enumerate(random.sample(ICD10, random.randint(1, 3)), 1):
                diagnoses.append({"Nr": len(diagnoses) + 1, "Fall": case, "Rang": rank, "Schlüssel": code})
            for test in random.sample(range(6), 3):
                _, usual, unit = tests[test]
                labs.append({"Nr": len(labs) + 1, "Fall": case, "PatNr": patient, "Analyt": test + 1})
                labs[-1] |= {"Abnahme": (start + timedelta(hours=1)).strftime(moment), "Einheit": unit}
                labs[-1]["Wert"] = f"{usual * random.uniform(0.8, 1.2):.2f}".replace(".", ",")
        if born.year < 1950 and random.random() < 0.8:
            deaths.append({"Nr": len(deaths) + 1, "PatNr": patient, "Am": random_day(random, 2023, 2023).strftime(day)})
    return {
        "Patienten": patients,
        "Fälle": cases,
        "Diagnosen": diagnoses,
        "Labor": labs,
        "Sterbefälle": deaths,
        "Verlegungen": moves,
        "Analyte": [{"Nr": n, "Bezeichnung": name} for n, (name, _, _) in enumerate(tests, 1)],
        "Stationen": [{"Nr": n, "Bezeichnung": name} for n, name in enumerate(wards, 1)],
    }


def consultorio(seed=2):
    """A Spanish practice with no visits, years of birth, and a wide table. Some patients have left, and none died."""
    random, day = Random(seed), "%d/%m/%Y"
    problems = dict(zip(["Diabetes tipo 2", "Hipertensión", "Asma", "Neumonía", "Mareo"], [*ICD10, ""], strict=True))
    people, noted, drugs, vitals = [], [], [], []
    for n in range(90):
        person, has_left = f"CS-{7000 + 13 * n}", n % 6 == 0
        people.append({"nhc": person, "año": random.randint(1935, 2005), "sexo": random.choice("HM")})
        people[-1] |= {"alta": random_day(random, 2012, 2017).strftime(day), "médico": f"M{random.randint(1, 5):03}"}
        people[-1]["baja"] = random_day(random, 2023, 2023).strftime(day) if has_left else "31/12/9999"
        for _ in range(random.randint(1, 4)):
            noted.append({"nhc": person, "fecha": random_day(random, 2018, 2022).strftime(day)})
            noted[-1]["problema"] = f"PR{random.randint(1, 5)}"
            start, code = random_day(random, 2018, 2022), random.choice(list(DRUGS))
            drugs.append({"nhc": person, "desde": start.strftime(day), "producto": code, "nombre": DRUGS[code]})
            drugs[-1] |= {"hasta": (start + timedelta(30)).strftime(day), "importe": f"{random.uniform(2, 40):.2f}"}
            vitals.append({"nhc": person, "fecha": random_day(random, 2018, 2022).strftime(day)})
            vitals[-1] |= {"peso": random.randint(50, 110), "talla": random.choice(["", random.randint(150, 195)])}
    return {
        "población": people,
        "historia": noted,
        "recetas": drugs,
        "constantes": vitals,
        "catálogo": [{"clave": f"PR{n}", "texto": t, "cie": code} for n, (t, code) in enumerate(problems.items(), 1)],
        "médicos": [{"médico": f"M{n:03}", "sexo": "HM"[n % 2], "apellido": "Ruiz" + "a" * n} for n in range(1, 6)],
    }


def flat_file(seed=3):
    """One table, with a row for each result. Each row repeats the patient's birth and sex."""
    random, rows = Random(seed), []
    for n in range(60):
        about = {"who": f"S{4000 + 7 * n}", "b": random_day(random, 1930, 2000).strftime("%m/%d/%Y")}
        about["s"] = random.choice(["Male", "Female"])
        for _ in range(random.randint(2, 6)):
            code, usual, unit = random.choice([("2345-7", 100, "mg/dL"), ("4548-4", 6, "%"), ("29463-7", 80, "kg")])
            result = {"t": random_day(random, 2020, 2022).strftime("%m/%d/%Y"), "c": code, "u": unit}
            rows.append(about | result | {"v": round(usual * random.uniform(0.8, 1.2), 1)})
    return {"export": rows}


def study(seed=4):
    """A study that has ages and no births, and lists up to three diagnoses in a row."""
    random = Random(seed)
    people = [{"subject": f"T{n:04}", "age": random.randint(18, 90), "sex": random.choice("FM")} for n in range(50)]
    history = []
    for person in people * 2:
        first, second, third = random.sample(ICD10, 3)
        history.append({"subject": person["subject"], "seen": random_day(random, 2021, 2022).isoformat(), "dx1": first})
        history[-1] |= {"dx2": random.choice([second, ""]), "dx3": random.choice([third, "NULL", "NULL"])}
    return {"subjects": people, "history": history}
