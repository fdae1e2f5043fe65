"""An invented vocabulary in which each concept has a near neighbour that a careless match would choose."""

from vocabulary.bundles import concept, maps_to, write_bundle

CONDITIONS = {
    1: "Atrial fibrillation",
    2: "Atrial flutter",
    3: "Acute renal failure",
    4: "Chronic renal failure",
    5: "Type 1 diabetes mellitus",
    6: "Type 2 diabetes mellitus",
    7: "Fracture of left femur",
    8: "Fracture of right femur",
    9: "Hodgkin lymphoma",
    10: "Non-Hodgkin lymphoma",
    11: "Ménière's disease",
    12: "Edema of esophagus",
    13: "Hypertension",
    14: "Hypotension",
    15: "Migraine with aura",
    16: "Migraine without aura",
    17: "Insomnia",
    18: "Chronic kidney disease stage 3",
    19: "Chronic kidney disease stage 4",
}
MEASUREMENTS = {
    20: "Potassium [Moles/volume] in Urine",
    21: "Potassium [Moles/volume] in Serum or Plasma",
    22: "Potassium [Moles/volume] in Body fluid",
    23: "Leukocytes [#/volume] in Cerebral spinal fluid",
    24: "Leukocytes [#/volume] in Blood by Automated count",
    25: "Alanine aminotransferase [Enzymatic activity/volume] in Serum or Plasma",
    26: "Alanine [Moles/volume] in Serum or Plasma",
    27: "Monocytes [#/volume] in Blood",
    28: "Monocytes/100 leukocytes in Blood",
    60: "Calcium [Presence] in Serum or Plasma",
    61: "Calcium [Mass/volume] in Serum or Plasma",
    62: "Calcium [Moles/volume] in Serum or Plasma",
    63: "Oxalate [Mass/volume] in Serum or Plasma",
    64: "Oxalate [Moles/volume] in Serum or Plasma",
}
DRUGS = {
    30: "digoxin",
    31: "digoxin 0.125 MG Oral Tablet",
    32: "digoxin 0.25 MG Oral Tablet",
    33: "digoxin 0.25 MG/ML Injection",
    34: "digoxin 0.5 MG/ML Injection",
    35: "lidocaine 10 MG/ML Injection",
    36: "lidocaine 20 MG/ML Injection",
    37: "heparin 5000 UNT/ML Injection",
    38: "heparin 5 UNT/ML Injection",
}
INGREDIENTS = {80: "warfarin", 81: "sodium", 82: "sodium chloride", 83: "chloride ion"}
CONCEPTS = [
    *(concept(number, name) for number, name in CONDITIONS.items()),
    *(concept(number, name, "Measurement", "LOINC") for number, name in MEASUREMENTS.items()),
    *(concept(number, name, "Drug", "RxNorm") for number, name in DRUGS.items()),
    concept(40, "megaliter", "Unit", "UCUM", code="ML"),
    concept(41, "milliliter", "Unit", "UCUM", code="mL"),
    concept(42, "microgram per liter", "Unit", "UCUM", code="ug/L"),
    concept(43, "milligram per liter", "Unit", "UCUM", code="mg/L"),
    concept(70, "billion per liter", "Unit", "UCUM", code="10*9/L"),
    concept(71, "thousand per microliter", "Unit", "UCUM", code="10*3/uL"),
    concept(72, "trillion per liter", "Unit", "UCUM", code="10*12/L"),
    concept(73, "milliequivalent per liter", "Unit", "UCUM", code="10*-3.eq/L"),
    *(concept(n, name, "Drug", "RxNorm", kind="Ingredient") for n, name in INGREDIENTS.items()),
    concept(44, "Excision of kidney", "Procedure"),
    concept(45, "Biopsy of kidney", "Procedure"),
    concept(46, "=Quiescence", "Observation"),
    concept(47, "Digoxin 0.25 MG Oral Tablet Box", "Drug", "RxNorm Extension", kind="Marketed Product"),
    concept(50, "Maturity onset diabetes", "Observation", "ICD10", standard="", code="E11.9"),
    concept(51, "Auricular fibrillation", standard="", invalid="U"),
    concept(52, "Withdrawn palpitations", invalid="D"),
    concept(53, "Cardiac glycosides", "Drug", "ATC", standard="C"),
]


def write_clinic(folder):
    return write_bundle(
        folder,
        concept=CONCEPTS,
        concept_synonym=[(11, "Endolymphatic hydrops", 0), (1, "ATRIAL FIBRILLATION", 0)],
        concept_relationship=[maps_to(1, 1), maps_to(50, 6), maps_to(50, 5, "D"), maps_to(51, 1), maps_to(51, 52)],
    )
