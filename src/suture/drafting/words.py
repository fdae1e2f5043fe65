"""Values whose meaning is the same in every source: the words for a sex, a kind of visit, or a unit."""

import re

from suture.drafting.columns import SourceColumn
from suture.drafting.hints import plain_words

_MALE = (
    "male man mannlich maennlich mann masculin masculino homme hombre varon maschio maschile uomo mies erkek mezczyzna"
)
_FEMALE = "female woman weiblich frau feminin femenino feminino femme mujer femmina femminile donna vrouw kvinna kvinne"
MALE = {*_MALE.split(), "mand", "muz", "мужскои", "男", "男性", "8507"}
FEMALE = {*_FEMALE.split(), "kvinde", "nainen", "", "kobieta", "zena", "женскии", "女", "女性", "8532"}
# A letter has a meaning only beside the other one: M is male beside F, and female (mujer) beside H (hombre).
_INITIALS = ("mf", "mw", "mk", "mn", "mz", "hf", "hm", "ek", "мж")
# M and V are man and vrouw in Dutch, but mujer and varón in Spanish. Only the column's name shows the language.
_INITIALS_BY_NAME = {"geslacht": "mv", "sexo": "vm"}

VISIT_KINDS = {
    (9201, "Inpatient Visit"): "inpatient,in patient,ip,imp,stationar,stationaer,vollstationar,hospitalisation,"
    "hospitalization,hospitalizacion,internacao,ricovero,klinisch,slutenvard",
    (
        9202,
        "Outpatient Visit",
    ): "outpatient,out patient,op,av,amb,ambulatory,clinic,wellness,office,ambulant,ambulatoire,"
    "consultation,consulta,consulta externa,ambulatorio,ambulatorial,ambulatoriale,poliklinisch,oppenvard",
    (9203, "Emergency Room Visit"): "emergency,emergency room,emergency department,er,ed,emer,notfall,notaufnahme,"
    "urgence,urgences,urgencia,urgencias,emergencia,pronto soccorso,spoed,seh,akut",
}
"""The words for each standard concept of a visit."""

_CANCELLED = (
    "entered.in.error|in.error|cancell?ed|deleted|void(ed)?|did.not.attend|no.?show|storniert|storno|abgesagt"
    "|nicht.erschienen|annul[eé]e?|anulad[oa]|annullat[oa]|cancelad[oa]|geannuleerd"
)
NOT_DONE = re.compile(
    f"{_CANCELLED}|refuted|ruled.out|not.done|not.given|planned|suspected|family.history|ausgeschlossen|verdacht"
)
"""A status which says that an event did not happen, or may not have."""
ATTENDED = re.compile("attended|arrived|seen|finished|completed?|fulfilled|abgeschlossen|erschienen|r[eé]alis[eé]e?")
NOT_ATTENDED = re.compile(f"{_CANCELLED}|dna|missed|planned|booked|scheduled|geplant")
"""Beside `ATTENDED`, the status of a visit that has not taken place. Elsewhere, a planned stay is an elective one."""
RELATIVE = re.compile(
    "(grand)?(mother|father|parent)|sister|brother|sibling|mutter|vater|[mp]ère|[mp]adre|moeder|vader|mãe"
)
DEAD = re.compile(
    "dead|died|death|deceased|verstorben|gestorben|tod|tot|decedee?|deces|fallecid[oa]|exitus|defuncion"
    "|decedut[oa]|decesso|obito|falecid[oa]|overleden|avliden"
)
REACTION = re.compile(
    r".*\b(rash|hives|urti[ck]aria|anaph|anafil|angio.?edem|itch|prurit|swelling|exanthem|ausschlag|[eé]ruption).*"
    "|mild|moderate|severe|leicht|schwer|leve|grave|s[eé]v[eè]re"
)
"""What a list of allergies says beside each drug."""
STRENGTH = re.compile(r"[0-9] ?([mµμu]?c?g|ml|unt|iu|meq|%)(?![a-z])|tablet|capsul|injecti|vaccin", re.IGNORECASE)
"""Found in the name of a product that is given, and not in that of an ingredient."""
ALLERGY = re.compile("all?erg(y|ie|ia)|intolerance")
UNIT = re.compile(
    r"%|mm ?hg|bpm|°[cf]|kg|cm|([mµμunpkd]?(g|mol|eq|i?u|val)|10.*|[#k]|ml)?/([mµμudnfp]?l|min|h|m2|mol)\b.*"
)
"""Common units of results, however the vocabulary spells them."""
DOSE_UNIT = re.compile(r"[mµμu]?c?g|ml|i\.?[ue]\.?|units?|tab.*|cap.*|meq|mmol")


def sexes(column: SourceColumn, least: float = 0.7) -> tuple[list[str], list[str]] | None:
    """Returns the column's spellings of male and of female, in lower case, if enough of its values are those."""
    plain = {value.lower(): plain_words(value) for value in column.common}
    initials = [*_INITIALS, *(pair for word, pair in _INITIALS_BY_NAME.items() if word in plain_words(column.name))]
    pairs = [pair for pair in initials if set(pair) <= set(plain.values())]
    pairs.sort(key=lambda pair: -column.share(lambda value: plain[value] in set(pair)))
    male, female = (
        sorted(value for value, word in plain.items() if word in words or (pairs and word == pairs[0][n]))
        for n, words in enumerate((MALE, FEMALE))
    )
    return (male, female) if column.share({*male, *female}.__contains__) >= least else None


def visit_kinds(column: SourceColumn) -> dict[tuple[int, str], list[str]]:
    """Returns the column's spellings of each kind of visit, in lower case."""
    plain = {value.lower(): plain_words(value) for value in column.common}
    kinds = {kind: sorted(v for v in plain if plain[v] in words.split(",")) for kind, words in VISIT_KINDS.items()}
    return {kind: spellings for kind, spellings in kinds.items() if spellings}
