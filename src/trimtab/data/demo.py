"""Generates the rows of `trimtab train demo`. The held-out rows have other names and cities."""

import json
import random

_NAMES = (
    "Ana Ben Carla David Elena Frank Grace Henry Iris Jack Kate Leo Maria Nina Oscar Paul Rosa Sam Tom Vera "
    "Adam Bella Chris Diana Eric Fiona George Hannah Ivan Julia Kevin Laura Mark Nora Omar Peter Rita Simon Tina Victor"
)
_CITIES = "Lima Paris Rome Tokyo Cairo Oslo Delhi Berlin Madrid Sydney Boston Dublin Seoul Vienna Lagos Quito"
_HELD_OUT_NAMES = "Alice Bruno Clara Daniel Emma Felix Helen Igor James Lucy Martin Olga Pedro Ruth Sofia Walter"
_HELD_OUT_CITIES = "Athens Lisbon Prague Toronto Nairobi Denver Munich Havana"


def training_rows() -> list[dict[str, str]]:
    return _rows(_NAMES.split(), _CITIES.split(), 512)


def held_out_rows() -> list[dict[str, str]]:
    return _rows(_HELD_OUT_NAMES.split(), _HELD_OUT_CITIES.split(), 64)


def _rows(names: list[str], cities: list[str], count: int) -> list[dict[str, str]]:
    # Only `random()` is promised to give the same numbers in every version of Python.
    uniform = random.Random(count).random
    rows = []
    for number in range(count):
        name = names[number % len(names)]
        city = cities[int(uniform() * len(cities))]
        age = 18 + int(uniform() * 62)
        prompt = f"Convert to JSON with keys name and age: In {city} we met {name}, who is {age}."
        rows.append({"prompt": prompt, "answer": json.dumps({"name": name, "age": age})})
    return rows
