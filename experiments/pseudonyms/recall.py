"""Measures how many labelled identifiers `data.pseudonyms.kinds=all` hides, what else it replaces, and how fast."""

import argparse
import json
import re
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from framework.config.composition import compose, read_settings, resolve
from framework.data.rendering.pseudonyms.files import load_pseudonymizer

DIRECT = (
    *("PERSON", "STREET_ADDRESS", "CREDIT_CARD", "PHONE_NUMBER", "EMAIL_ADDRESS", "IBAN_CODE", "US_SSN"),
    *("IP_ADDRESS", "US_DRIVER_LICENSE"),
)
HALVES = {"tuned": [0], "held-out": [1], "all": [0, 1]}
"""The texts are filled-in templates. A template's number, even or odd, decides the half of all its texts."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="texts with spans, as in presidio-research's synth_dataset_v2.json")
    parser.add_argument("overrides", nargs="*", help="such as data.pseudonyms.models=[...]")
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--misses", action="store_true", help="print the texts in which an identifier is left")
    options = parser.parse_intermixed_args()
    records = [
        each for each in json.loads(options.file.read_bytes()) if each["template_id"] % 2 in HALVES[options.half]
    ]
    with tempfile.TemporaryDirectory() as folder:
        overrides = ["data.pseudonyms.kinds=all", f"data.pseudonyms.key_file={folder}/key", *options.overrides]
        pseudonymizer = load_pseudonymizer(read_settings(resolve(compose(overrides))).data.pseudonyms)
        pseudonymizer.replace("This loads the models.")
        texts = [record["full_text"] for record in records]
        for reading in "first", "second":
            start = time.perf_counter()
            pseudonymizer.prepare(texts)
            found = [[] for _ in texts]
            treated = list(map(pseudonymizer.replace, texts, found))
            print(f"{sum(map(len, texts)) / (time.perf_counter() - start):,.0f} characters a second, {reading} time")
        restored = sum(pseudonymizer.restore(new) == old for new, old in zip(treated, texts, strict=True))
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB at the peak")
    print(f"{restored} of {len(texts)} texts are restored exactly")
    report(records, found, treated, options.misses)


def report(records: list[dict], found: list[list], treated: list[str], shows_misses: bool) -> None:
    """Only letters and digits count. An identifier is hidden if all of its own lie in what was replaced."""
    labelled, hidden, characters, touched = Counter(), Counter(), Counter(), Counter()
    for record, replacements, new in zip(records, found, treated, strict=True):
        text = record["full_text"]
        counts = np.array([character.isalnum() for character in text])
        replaced, direct, any_label = np.zeros((3, len(text)), bool)
        for each in replacements:
            for match in re.finditer(rf"(?<![^\W\d_]){re.escape(each.original)}(?![^\W\d_])", text):
                replaced[match.start() : match.end()] = True
        for span in record["spans"]:
            place = slice(span["start_position"], span["end_position"])
            any_label[place] = True
            if span["entity_type"] not in DIRECT:
                touched[span["entity_type"]] += (replaced & counts)[place].sum()
            else:
                direct[place] = True
                is_hidden = bool(replaced[place][counts[place]].all())
                labelled[span["entity_type"]] += 1
                hidden[span["entity_type"]] += is_hidden
                if shows_misses and not is_hidden:
                    print(f"{span['entity_value']!r} in {new!r}")
        for name, others in ("outside direct identifiers", counts & ~direct), ("with no label", counts & ~any_label):
            characters[name] += others.sum()
            touched[name] += replaced[others].sum()
    for kind, count in labelled.most_common():
        print(f"{kind}: {hidden[kind]} of {count}, {hidden[kind] / count:.1%}")
    print(f"All: {hidden.total()} of {labelled.total()}, {hidden.total() / labelled.total():.1%}")
    for name, count in characters.items():
        print(f"Replaced of the characters {name}: {touched[name]} of {count}, {touched.pop(name) / count:.2%}")
    print("Replaced under other labels:", ", ".join(f"{name} {count}" for name, count in touched.most_common()))


if __name__ == "__main__":
    main()
