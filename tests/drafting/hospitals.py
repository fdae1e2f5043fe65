"""Invented extracts with the awkward habits of real hospitals' systems."""

from datetime import timedelta
from random import Random

from drafting.invented import DRUGS, ICD10, random_day


def two_sites(seed=5):
    """A Dutch group of two hospitals. Each numbers its own patients, and a few numbers are in use at both.

    A contact is known by its patient and its own number, which starts at 1 for each patient. It has no end.
    """
    random, day = Random(seed), "%d-%m-%Y"
    numbers = [("NRD", 50_000 + 7 * n) for n in range(100)] + [("ZUI", 50_672 + 7 * n) for n in range(100)]
    people, contacts, diagnoses, results = [], [], [], []
    for site, number in numbers:
        who = {"locatie": site, "patientnr": number}
        people.append(who | {"geboortejaar": random.randint(1930, 2005), "geslacht": random.choice("MV")})
        for contact, seen in enumerate(sorted(random_day(random, 2019, 2022) for _ in range(random.randint(1, 3))), 1):
            contacts.append(who | {"volgnr": contact, "datum": seen.strftime(day)})
            contacts[-1]["soort"] = random.choice(["klinisch", "poliklinisch"])
            diagnoses.append(who | {"volgnr": contact, "icd10": random.choice(ICD10)})
            code, usual, unit = random.choice([("2345-7", 100, "mg/dL"), ("4548-4", 6, "%")])
            results.append(who | {"afname": seen.strftime(day), "loinc": code, "eenheid": unit})
            results[-1]["uitslag"] = f"{usual * random.uniform(0.8, 1.2):.1f}".replace(".", ",")
    return {"patienten": people, "contacten": contacts, "diagnosen": diagnoses, "uitslagen": results}


def surgery(seed=6):
    """An English practice with keys of text. Its tables also have what was booked, deleted or is still due."""
    random, day = Random(seed), "%d/%m/%Y"
    tables = {name: [] for name in ("register", "appointments", "problems", "vaccinations", "operations", "vitals")}
    staff = [f"GP{n:02}" for n in range(1, 41)]
    tables["clinicians"] = [
        {"ref": ref, "dob": random_day(random, 1955, 1990).strftime(day), "sex": random.choice("MF")} for ref in staff
    ]
    tables["next_of_kin"] = []
    for n in range(120):
        who = {"ref": f"{random.choice('ABCDEFG')}X-{n:03}{random.choice('KLMN')}"}
        about = {"dob": random_day(random, 1930, 2005).strftime(day), "sex": random.choice("MF")}
        tables["register"].append(who | about | {"usual_gp": random.choice(staff)})
        if n % 3:
            kin = {"dob": random_day(random, 1930, 2005).strftime(day), "sex": random.choice("MF")}
            tables["next_of_kin"].append(who | kin)
        for _ in range(random.randint(1, 4)):
            seen, visit = random_day(random, 2019, 2022), f"V{len(tables['appointments']) * 3 + 10_001}"
            status = random.choices(["Attended", "Did not attend", "Cancelled"], [8, 1, 1])[0]
            tables["appointments"].append({"visit": visit, **who, "date": seen.strftime(day), "status": status})
            tables["appointments"][-1] |= {"seen_by": random.choice(staff), "kind": "Clinic"}
            if status != "Attended":
                continue
            onset = random.choice([seen - timedelta(random.randint(0, 90))] * 2 + [None])
            tables["problems"].append({"visit": visit, **who, "code": random.choice(ICD10)})
            tables["problems"][-1] |= {"onset": onset and onset.strftime(day), "recorded": seen.strftime(day)}
            tables["vitals"].append({"visit": visit, **who, "date": seen.strftime(day), "room": random.randint(1, 24)})
            tables["vitals"][-1] |= {"weight": random.choice([round(random.uniform(50, 110), 1)] * 5 + [-99])}
            tables["vitals"][-1] |= {"pulse": random.choice([random.randint(50, 110)] * 5 + [0])}
            tables["vitals"][-1] |= {"bp": f"{random.randint(100, 170)}/{random.randint(60, 99)}"}
        given, booked = random_day(random, 2019, 2022), random_day(random, 2019, 2022)
        tables["vaccinations"].append(who | {"cvx": random.choice(["140", "115", "33"]), "given": given.strftime(day)})
        tables["vaccinations"][-1]["next_due"] = (given + timedelta(365)).strftime(day)
        done = random.choice([booked + timedelta(random.randint(0, 60))] * 3 + [None])
        tables["operations"].append(who | {"procedure": random.choice(["Appendectomy", "Cataract", "Hip repair"])})
        tables["operations"][-1] |= {"scheduled": booked.strftime(day), "performed": done and done.strftime(day)}
    return tables


def clinique(seed=7):
    """A French clinic that numbers its stays and its consultations from 1, in two tables. Flags mark what is void."""
    random, day = Random(seed), "%d/%m/%Y"
    tables = {name: [] for name in ("malades", "sejours", "consultations", "diagnostics", "traitements", "biologie")}
    tests = {
        "GLY": ("Glycémie", 5.5, "mmol/L"),
        "CREA": ("Créatinine", 80, "µmol/L"),
        "HB": ("Hémoglobine", 13, "g/dL"),
    }
    tables["analyses"] = [{"code": code, "libelle": label, "unite": unit} for code, (label, _, unit) in tests.items()]
    for n in range(1, 131):
        who = {"ipp": f"{n * 11:06}"}
        tables["malades"].append(who | {"naissance": random_day(random, 1930, 2005).strftime(day)})
        tables["malades"][-1] |= {"sexe": random.choice("HF"), "deces": random.choice(["N"] * 9 + ["O"])}
        for _ in range(random.randint(1, 2)):
            start, stay = random_day(random, 2019, 2022), len(tables["sejours"]) + 1
            tables["sejours"].append({"num": stay, **who, "entree": start.strftime(day)})
            tables["sejours"][-1]["sortie"] = (start + timedelta(random.randint(1, 9))).strftime(day)
            tables["diagnostics"].append({"sejour": stay, "cim10": random.choice(ICD10).replace(".", "")})
            tables["diagnostics"][-1]["annule"] = int(random.random() < 0.1)
            tables["traitements"].append({"sejour": stay, "produit": random.choice(list(DRUGS))})
            tables["traitements"][-1] |= {"jour": start.strftime(day), "administre": random.choice("OOOON")}
            for code, (_, usual, _) in tests.items():
                tables["biologie"].append({**who, "jour": start.strftime(day), "heure": "08:30", "code": code})
                tables["biologie"][-1]["valeur"] = f"{usual * random.uniform(0.8, 1.2):.1f}".replace(".", ",")
        for _ in range(random.randint(0, 3)):
            seen = random_day(random, 2019, 2022).strftime(day)
            tables["consultations"].append({"num": len(tables["consultations"]) + 1, **who, "jour": seen})
    return tables


def ward_system(seed=8):
    """A Finnish hospital whose table of stays has a row for each ward, and whose staff outnumber the patients."""
    random, day = Random(seed), "%-d.%-m.%Y"
    tables = {name: [] for name in ("asiakkaat", "hoitojaksot", "tutkimukset", "syyt")}
    tables["henkilokunta"] = [
        {"tunnus": n, "syntynyt": random.randint(1955, 2000), "sukupuoli": random.choice(["mies", "nainen"])}
        for n in range(1, 151)
    ]
    for n in range(1, 101):
        tables["asiakkaat"].append({"tunnus": n, "syntynyt": random.randint(1925, 2015)})
        tables["asiakkaat"][-1]["sukupuoli"] = random.choice(["mies", "nainen"])
        for _ in range(random.randint(1, 3)):
            start, stay = random_day(random, 2019, 2022), f"J{random.randrange(10**7):07}"
            for _ in range(random.choice([1, 1, 2, 3])):
                end = start + timedelta(random.randint(1, 6))
                tables["hoitojaksot"].append({"jakso": stay, "asiakas": n, "hoitaja": random.randint(1, 150)})
                tables["hoitojaksot"][-1] |= {"alku": start.strftime(day), "loppu": end.strftime(day)}
                tables["hoitojaksot"][-1]["tyyppi"] = "inpatient"
                start = end
            tables["syyt"].append({"jakso": stay, "koodi": random.choice(ICD10)})
            code, usual, unit = random.choice([("2345-7", 100, "mg/dL"), ("4548-4", 6, "%")])
            tables["tutkimukset"].append({"asiakas": n, "tekija": random.randint(1, 150), "pvm": end.strftime(day)})
            tables["tutkimukset"][-1] |= {
                "koodi": code,
                "tulos": round(usual * random.uniform(0.8, 1.2), 1),
                "yks": unit,
            }
    return tables
