import csv
import json
import sys

import pytest
from vocabulary.bundles import command

from benchmarks.suites.suggestions import MODEL, is_held_out
from suture import SutureError, evaluate_suggestions, read_codes, read_mapped_codes, suggest_concepts
from suture.vocabulary.model import CodeProfile
from suture.vocabulary.suggestions import STRONG_SCORE

pytestmark = pytest.mark.slow

CODES = "source_code,source_name,domain_id\n007,AFib,Condition\nK,Potassium (urine),\nQ,zzzz,Drug\n"


def best(name, domain, vocab, code="local", **options):
    return suggest_concepts([(code, name, domain)], vocab, **options)[0].matches[0]


@pytest.mark.parametrize(
    ("name", "domain", "right"),
    [
        ("AFib", "Condition", 1),
        ("Auricular fibrillation", "Condition", 1),
        ("kidney failure, acute", "Condition", 3),
        ("CRF", "Condition", 4),
        ("Diabetes type II", "Condition", 6),
        ("Rt femoral fx", "Condition", 8),
        ("Lymphoma, non-Hodgkin", "Condition", 10),
        ("Hodgkin's lymphoma, unspecified", "Condition", 9),
        ("Oesophageal oedema", "Condition", 12),
        ("hypotenison", "Condition", 14),
        ("Migraine w/o aura", "Condition", 16),
        ("CKD4", "Condition", 19),
        ("K", "Measurement", 21),
        ("Potassium, blood", "Measurement", 21),
        ("Urine K", "Measurement", 20),
        ("Potassium (ascites)", "Measurement", 22),
        ("WBC CSF", "Measurement", 23),
        ("White cell count", None, 24),
        ("ALT", "measurement", 25),
        ("Monos #", "Measurement", 27),
        ("Monocytes %", "Measurement", 28),
        ("DIGOXIN", "Drug", 30),
        ("Digoxin 250mcg tab", "Drug", 32),
        ("Digoxin 0,125 mg tabl.", "Drug", 31),
        ("digoxin 0.5mg/2mL amp", "Drug", 33),
        ("Lignocaine HCl 2% inj", "Drug", 36),
        ("Heparin 5,000 units/mL", "Drug", 37),
        ("µg/l", "Unit", 42),
        ("mcg/L", "Unit", 42),
        ("ml", "Unit", 41),
        ("Nephrectomy", "Procedure", 44),
        *(
            (unit, "Unit", 70)
            for unit in ("10^9/L", "x10E9/l", "10\u2079/L", "\u00d7 10**9 cells/L", "Giga/l", "1e9/L")
        ),
        *((unit, "Unit", 71) for unit in ("K/uL", "10^3/\u00b5L", "thou/mcL", "x1000/uL")),
        ("10^6/mm3", "Unit", 72),
        ("mEq/L", "Unit", 73),
        ("sodium warfarin", "Drug", 80),
        ("Warfarin sodium", "Drug", 80),
        ("Sodium warfarin", None, 80),
        ("Sodium chloride", "Drug", 82),
        ("Oxalic acid (umol/L)", "Measurement", 64),
        ("Atrl flttr", "Condition", 2),
        ("MonoAbs", "Measurement", 27),
    ],
)
def test_clinical_wording_is_understood(clinic, name, domain, right):
    assert best(name, domain, clinic).concept.concept_id == right


@pytest.mark.parametrize(
    ("name", "profile", "right"),
    [
        ("Calcium", CodeProfile(units={"mmol/L": 9, "mg/dL": 1}), 62),
        ("Calcium", CodeProfile(units={"mEq/l": 9}), 62),
        ("Calcium", CodeProfile(units={"mM": 9}), 62),
        ("Calcium", CodeProfile(units={"MG/100 ML": 9}), 61),
        ("Calcium", CodeProfile(text_rows=9), 60),
        ("Calcium", CodeProfile(units={"mg/dL": 9}, text_rows=9, texts={"NEG": 9}), 60),
        ("Monocytes", CodeProfile(units={"%": 9}), 28),
        ("Monocytes", CodeProfile(units={"10^9/L": 9}), 27),
    ],
)
def test_units_and_values_choose_among_a_tests_forms(clinic, name, profile, right):
    assert best(name, "Measurement", clinic, profiles={"local": profile}).concept.concept_id == right


def test_numbers_are_not_a_presence(clinic):
    matches = suggest_concepts([("a", "Calcium")], clinic, profiles={"a": CodeProfile(number_rows=9)})[0].matches
    assert matches[2].concept.concept_id == 60 and matches[2].score < STRONG_SCORE
    assert matches[2].why.endswith("but the results are numbers")


def test_a_lists_units_are_used(clinic, tmp_path):
    output = suggest(tmp_path, clinic, "code,name,Unit\na,Calcium,mmol/l\nb,Calcium,mg/dl\n", "--json").stdout
    first = [each["matches"][0] for each in json.loads(output)]
    assert [match["concept_id"] for match in first] == [62, 61] and first[0]["why"].endswith("fits mmol/l")


def test_each_match_says_why(clinic):
    assert best("WBC, CSF", "Measurement", clinic).why == "WBC as Leukocytes; same specimen (spinal fluid)"
    assert best("Endolymphatic hydrops, left", None, clinic).why == (
        "synonym 'Endolymphatic hydrops'; has Endolymphatic, hydrops; lacks left"
    )


def test_only_valid_standard_concepts_of_the_domain_are_suggested(clinic):
    found = suggest_concepts([("a", "withdrawn palpitations"), ("b", "glycosides"), ("c", "insomnia", "Drug")], clinic)
    assert [each.matches for each in found] == [[], [], []]


def test_a_code_counts_only_if_the_label_bears_it_out(clinic):
    assert "same code (E11.9)" in best("maturity diabetes", None, clinic, code="E119").why
    assert best("Insomnia", None, clinic, code="E119").concept.concept_id == 17
    assert best("", None, clinic, code="E119").concept.concept_id == 6


def suggest(tmp_path, clinic, text, *flags):
    (tmp_path / "codes.csv").write_bytes(text.encode())
    return command("concepts", "suggest", tmp_path / "codes.csv", "--vocab", clinic, *flags)


def written(file):
    with file.open(encoding="utf-8-sig", newline="") as text:
        return list(csv.reader(text))


def test_every_code_is_in_the_output(clinic, tmp_path):
    for _ in range(2):
        assert "2 of 3 codes" in suggest(tmp_path, clinic, CODES, "--top", 1, "-o", tmp_path / "out.csv").stdout
    assert [row[:4] for row in written(tmp_path / "out.csv")] == [
        ["source_code", "rank", "concept_id", "concept_name"],
        ["007", "1", "1", "Atrial fibrillation"],
        ["K", "1", "20", "Potassium [Moles/volume] in Urine"],
        ["Q", "1", "0", "No matching concept"],
    ]
    assert json.loads(suggest(tmp_path, clinic, CODES, "--json").stdout)[0]["matches"][0]["concept_id"] == 1
    assert "AFib as Atrial fibrillation" in suggest(tmp_path, clinic, CODES).stdout


def test_no_cell_is_a_formula(clinic, tmp_path):
    suggest(tmp_path, clinic, "code,name\n=1+1,@quiescence\n-9,-quiescence\n", "--top", 1, "-o", tmp_path / "out.csv")
    assert [(row[0], row[3], row[6]) for row in written(tmp_path / "out.csv")[1:]] == [
        ("'=1+1", "'=Quiescence", "'@quiescence"),
        ("-9", "'=Quiescence", "'-quiescence"),
    ]


def test_the_output_never_replaces_another_file(clinic, tmp_path):
    assert suggest(tmp_path, clinic, CODES, "-o", tmp_path / "codes.csv").exit_code == 1
    assert (tmp_path / "codes.csv").read_text() == CODES


def test_a_list_as_a_spreadsheet_saves_it(tmp_path):
    (file := tmp_path / "c.csv").write_text(
        "Our codes;;\r\n\r\nNote;Source Name;SOURCE_CODE\r\n;Fièvre;01\r\n", "cp1252"
    )
    assert read_codes(file) == [("01", "Fièvre", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source_code,title\n1,a\n", "no column source_name"),
        ("source_code,source_name\n1,a\n2,b\n3,c,d\n4,e\n", "line 4"),
        ("source_code,source_name\n1,a\n,b\n", "line 3, source_code: it is empty"),
        ("source_code,source_name,domain_id\n1,a,Drug\n2,b,Drugs\n", "code 2 in the list.*Did you mean 'drug'"),
    ],
)
def test_a_bad_list_is_refused(clinic, tmp_path, text, message):
    (tmp_path / "c.csv").write_text(text)
    with pytest.raises(SutureError, match=message):
        suggest_concepts(read_codes(tmp_path / "c.csv"), clinic)


def test_evaluating_counts_any_approved_target(clinic, tmp_path):
    rows = "a,AFib,Condition,17\na,AFib,Condition,1\nb,Atrial flutter,Condition,1\nc,digoxin,Drug,53\nd,none,Drug,0\n"
    (file := tmp_path / "m.csv").write_text(f"source_code,source_name,domain_id,target_concept_id\n{rows}")
    result = json.loads(command("concepts", "evaluate", file, "--vocab", clinic, "--json").stdout)
    assert (result["codes"], result["top_1"], result["top_5"], result["out_of_reach"]) == (3, 0.3333, 0.6667, 1)
    assert result["by_domain"]["Condition"] == {"codes": 2, "top_1": 0.5, "top_5": 1.0, "top_10": 1.0}
    assert "33.3%" in command("concepts", "evaluate", file, "--vocab", clinic).stdout
    assert evaluate_suggestions([("b", "Atrial flutter", None, [1])], clinic).ranks == [2]
    spellings = [("a", "AFib", domain, [1]) for domain in ("condition", "\uff23ondition ")]
    assert evaluate_suggestions(spellings, clinic).by_domain.keys() == {"Condition"}
    with pytest.raises(SutureError, match="no approved mapping"):
        evaluate_suggestions([], clinic)
    file.write_text("source_code,source_name,target_concept_id\na,b,4.5E+07\n")
    with pytest.raises(SutureError, match="line 2, target_concept_id"):
        read_mapped_codes(file)


def test_accuracy_on_labels_that_tuning_never_saw(corpus):
    mapped = [code for code in read_mapped_codes(corpus / "concept-mapping" / "dev.csv") if is_held_out(code.name)]
    overall = evaluate_suggestions(mapped, corpus / "concept-mapping" / "pool").overall
    assert overall.codes == 700
    assert overall.within[1] >= 0.63 and overall.within[10] >= 0.87


def test_a_model_is_never_fetched_unasked(clinic, tmp_path, monkeypatch):
    with pytest.raises(SutureError, match="suture vocab fetch-model some/model"):
        best("a", None, clinic, model="some/model")
    with pytest.raises(SutureError, match=r"no model\.onnx"):
        best("a", None, clinic, model=tmp_path)
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(SutureError, match="cannot be loaded"):
        best("a", None, clinic, model=tmp_path)
    monkeypatch.setitem(sys.modules, "fastembed", None)
    with pytest.raises(SutureError, match=r"pip install 'suture\[embeddings\]'"):
        best("a", None, clinic, model=MODEL)


def test_a_model_finds_what_shares_no_word(clinic, cache):
    if (fetched := command("vocab", "fetch-model", MODEL)).exit_code:
        pytest.skip(fetched.stderr)
    assert suggest_concepts([("a", "cannot sleep", "Condition")], clinic)[0].matches == []
    match = best("cannot sleep", "Condition", clinic, model=MODEL)
    assert match.concept.concept_id == 17 and "meaning" in match.why
    assert len(list(cache.rglob("*.npy"))) == 1
    (folder,) = (cache / "models").iterdir()
    assert best("cannot sleep", "Condition", clinic, model=folder) == match
    assert best("Digoxin 250mcg tab", None, clinic, model=MODEL).concept.concept_id == 32
