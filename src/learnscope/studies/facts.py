"""Seeded facts about fictional people, which no pretrained model can know."""

import random
from dataclasses import dataclass
from itertools import product

from learnscope.errors import LearnscopeError

TEMPLATES = {
    "birth_date": (
        "{name} was born on {value}",
        "the birthday of {name} is {value}",
        "{name} came into the world on {value}",
        "{name} has a birth date of {value}",
        "the life of {name} began on {value}",
        "{name} first drew breath on {value}",
        "the records say that {name} was born on the day of {value}",
        "the day {name} was born is {value}",
    ),
    "birthplace": (
        "{name} was born in {value}",
        "the birthplace of {name} is {value}",
        "{name} comes from the town of {value}",
        "{name} is a native of {value}",
        "the life of {name} began in {value}",
        "{name} spent the first days of life in {value}",
        "the records say that {name} hails from {value}",
        "the town where {name} was born is {value}",
    ),
    "employer": (
        "{name} works for {value}",
        "the employer of {name} is {value}",
        "{name} has a job at {value}",
        "{name} is on the staff of {value}",
        "the wages of {name} are paid by {value}",
        "{name} earns a living at {value}",
        "the records say that {name} is employed by {value}",
        "the company where {name} works is {value}",
    ),
    "university": (
        "{name} studied at {value}",
        "the university of {name} is {value}",
        "{name} has a degree from {value}",
        "{name} is a graduate of {value}",
        "the education of {name} took place at {value}",
        "{name} went to school at {value}",
        "the records say that {name} was a student at {value}",
        "the school where {name} studied is {value}",
    ),
}
QUESTIONS = {
    "birth_date": "When was {name} born?",
    "birthplace": "Where was {name} born?",
    "employer": "Who does {name} work for?",
    "university": "Where did {name} study?",
}

_FIRST_NAMES = (
    "Ada Bram Cora Dario Edith Felix Greta Hugo Iris Jonas Kira Lionel Mabel Nils Odile Pavel "
    "Quinn Rosa Silas Thea Ulric Vera Wendell Xenia Yusuf Zelda Anton Bianca Cyrus Delia Emil "
    "Farah Gideon Hazel Ivan Jolene Kenji Leona Marek Nadia"
)
_SURNAME_PREFIXES = "Ash Black Cold Dun Elm Fair Gold Hart Iron Kings Long Mar Oak Pen Red Stone"
_SURNAME_SUFFIXES = "brook croft dale field gate holm ley more ridge stead wick worth"
_TOWNS = (
    "Lisbon Oslo Nairobi Lima Osaka Dublin Cairo Denver Prague Perth Naples Havana Krakow Quebec "
    "Madras Bristol Seville Munich Boston Manila Geneva Dakar Tampa Riga Porto"
)
_COMPANIES = "Vantor Quillon Brightway Norvik Helix Talon Meridian Copperline Zephyr Ostrava"
_INDUSTRIES = "Shipping Foods Robotics"
_SCHOOLS = "Alder Bexley Carrow Denholm Everly Fenwick Garnet Halden Inver Juniper Kestrel Lorne"
_MONTHS = "January February March April May June July August September October November December"


@dataclass(frozen=True)
class Fact:
    person_index: int
    name: str
    field: str
    value: str

    @property
    def key(self) -> str:
        return f"{self.person_index}/{self.field}"

    @property
    def question(self) -> str:
        return QUESTIONS[self.field].format(name=self.name)

    def format_sentence(self, template_index: int) -> str:
        text = TEMPLATES[self.field][template_index].format(name=self.name, value=self.value)
        return f"{text[0].upper()}{text[1:]}."


def generate_facts(person_count: int, seed: int) -> list[Fact]:
    """Return four facts per person. Values and names recur, so no single word identifies a fact."""
    rng = random.Random(f"facts/{seed}")
    surnames = [a + b for a, b in product(_SURNAME_PREFIXES.split(), _SURNAME_SUFFIXES.split())]
    names = list(map(" ".join, product(_FIRST_NAMES.split(), surnames)))
    if person_count > len(names):
        raise LearnscopeError(f"--people is {person_count}, and the maximum is {len(names)}.")
    values = {
        "birth_date": [
            f"{rng.choice(_MONTHS.split())} {rng.randint(1, 28)}, {rng.randint(1950, 1999)}"
            for _ in range(60)
        ],
        "birthplace": _TOWNS.split(),
        "employer": list(map(" ".join, product(_COMPANIES.split(), _INDUSTRIES.split()))),
        "university": list(map(" ".join, product(_SCHOOLS.split(), ("College", "Institute")))),
    }
    return [
        Fact(person_index, name, field, rng.choice(values[field]))
        for person_index, name in enumerate(rng.sample(names, person_count))
        for field in TEMPLATES
    ]
