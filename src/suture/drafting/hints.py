"""What the name of a table or column suggests, in the languages that are common in health data.

A hint chooses among columns whose values fit a role equally well. It never gives a role to values that do not fit it.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol, TypeVar
from unicodedata import combining, normalize

from suture.core.schema import words_of


class Named(Protocol):
    @property
    def name(self) -> str: ...


N = TypeVar("N", bound=Named)


@lru_cache(maxsize=10_000)
def plain_words(text: str) -> str:
    """Returns the text's words in lower case, without accents."""
    return normalize("NFC", "".join(c for c in normalize("NFD", words_of(text)) if not combining(c)))


class Hint:
    def __init__(self, stems: str, words: str = "") -> None:
        """A name fits if it contains one of the `stems`, or has one of the `words` whole."""
        self._pattern = re.compile("|".join([*stems.split(), *(rf"\b{word}\b" for word in words.split())]))

    def fits(self, *things: Named) -> bool:
        return any(self._pattern.search(plain_words(thing.name)) for thing in things)

    def narrow(self, candidates: Sequence[N]) -> list[N]:
        """Returns the candidates whose names fit, or all of them if none does."""
        return [each for each in candidates if self.fits(each)] or list(candidates)


PERSON = Hint(
    "patient person subject pacient pazient pasient pacjen potila people member demogra client пациент 患者",
    "pat pt pid mrn ipp nhc hasta",
)
STAFF = Hint(
    "doctor physician provider practitioner staff employee nurse surgeon operator prescriber personnel arzt aerzt "
    "operateur medecin prescripteur chirurgien intervenant medico"
)
BIRTH = Hint(
    "birth brth geburt gebdat gebjahr geboor geboren naiss nacim nasci fodel fods føds "
    "synty urodz naroz szulet dogum рожд 出生 生年",
    "(my)?dob yob born geb ddn nac nasc fodd",
)
AGE = Hint("leeftijd возраст 年齢 年龄", "age alter edad idade eta alder wiek ika vek yas")
SEX = Hint(
    "gender geschl geslacht sukupuoli pohlav cinsiyet 性別 性别",
    "sex sexe sexo sesso genero kon kjønn køn płec plec пол",
)
DEATH = Hint(
    "death dthd deceas sterbe todes storben deces decede fallec defun decesso overlij overled sterf dods "
    "døds avlid kuol zgon smrt umrt halal vefat смерт 死亡",
    "dod død died dead obitos? mortes? mort(ality)? muertes? olum",
)
VISIT = Hint(
    "visit encounter admission episod sejour aufenthalt besuch kontakt contact consulta ingreso ricover opname "
    "bezoek besok besøk kaynti wizyt pobyt atendimento internac hospitali визит 受診 入院 就诊",
    "stays? venues? spells? f(a|ae)lle?",
)
_ADMISSION, _DISCHARGE = "admi aufnahme entree ingres opname", "disch disdat entlass sortie ontslag dimiss egreso"
ADMISSION, DISCHARGE = Hint(_ADMISSION), Hint(_DISCHARGE)
START = Hint(f"{_ADMISSION} start begin onset debut inicio inizio collect specimen abnahme prelev", "from von desde in")
END = Hint(f"{_DISCHARGE} stop enddat endtim eind salida resol abate slut", "end ende fin fine to bis hasta alta out")
BOOKKEEPING = Hint(
    "creat updat modif insert export extract import entered record store verif bill book "
    "erfass geaendert geandert saisie",
    "load(ed)? etl sys.?(date|time)",
)
NOT_YET = Hint(
    "schedul planned expir geplant verfall prevu previst programm prochain proxim gepland volgende "
    "scadenz caduc perempt",
    "due next review follow.?up (nae?chste|faellig)[rs]? valid.until",
)
"""A date that is set beforehand, and on which nothing need have happened."""
ORDERED = Hint("request anforder auftrag demande solicit richiest aanvra bestall", "order(ed)?")
UNDONE = Hint(
    "cancel storn delet geloescht geloscht supprim ausgeschl refut suspect verdacht certainty sicherheit vervall",
    r"ann?ul\w* void(ed)? ruled.out no.?show dna",
)
DONE = Hint(
    "verabreicht durchgef antwort reponse respuesta",
    "administered administree? administrad[oa] given performed attended done realisee? confirmed answer",
)
"""These two name a column that marks which rows happened."""
PLACE = Hint(
    "zimmer station chambre habitac", "room bed ward unit site dept bett raum lit salle sala cama kamer device user"
)
CODE = Hint("code codi kod item test analy param icd concept schlussel コード код", "cd cod ndc atc")
VALUE = Hint("value result wert ergebnis valeur valor waarde uitslag varde wynik tulos risultat 値", "val")
DOSE = Hint("dose dosis dosag strength quantit", "qty")
DAYS_SUPPLY = Hint("supply", "days tage jours dias giorni dagen")
IDENTIFIER = Hint("number nummer numero", "id no nr num key seq ref zip year")
MONEY = Hint("cost price charge amount pay fee kosten preis betrag cout prix montant precio importe expens revenue")
MEASURE = Hint(
    "weight height systol diastol pressure puls temperat gewicht gr(o|oe)(ss|ß)e poids taille talla altura lengte "
    "glucos cholest creatinin h(a|ae|e)moglob saturat",
    "ht wt kg cm mmhg mmol bmi imc sbp dbp bp hr rr peso spo2 hba1c temp bpm",
)
ALLERGY = Hint("allerg alerg intoleran unvertr")
NOT_THE_PATIENTS_OWN = Hint("famil relative planned cancel")
"""Rows that may not be things that happened to the patient."""
TABLES = {
    "drug_exposure": Hint(
        "drug medic(at|am|in|ij|ac) medika prescri arznei verordn farma pharma rezept recet ordonn "
        "lakemed vacc impf immuni[sz]",
        "rx meds? atc ndc leki",
    ),
    "procedure_occurrence": Hint(
        "proced prozed oper(at|t) surg eingriff verricht interven chirurg cirug zabieg",
        "actes? ops opcs4? cpt4? ccam proc",
    ),
    "condition_occurrence": Hint(
        "diagn condition problem disease krank maladie enferm rozpozn 病名 诊断 диагноз", "dx diag"
    ),
    "measurement": Hint(
        "labor labev labres labtest measur vital messw messung mesur analy biolog 検査 анализ", "labs? labo"
    ),
    "device_exposure": Hint("device implant"),
    "observation": Hint("observ beobacht survey question allerg alerg"),
}
"""By the CDM table that the name suggests."""
