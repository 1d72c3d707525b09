"""Writes the bundled tickets with a name and an address in each prompt, and that name in each answer."""

import argparse
import json
import random
from pathlib import Path

import framework.data

TICKETS = Path(framework.data.__file__).with_name("bundled") / "tickets"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the source of the names and addresses, as for recall.py")
    parser.add_argument("to", type=Path, help="a new folder")
    options = parser.parse_args()
    spans = [span for record in json.loads(options.file.read_bytes()) for span in record["spans"]]

    def values(kind: str) -> list[str]:
        return sorted({" ".join(span["entity_value"].split()) for span in spans if span["entity_type"] == kind})

    generator = random.Random(0)
    names = values("PERSON")
    generator.shuffle(names)
    addresses = values("STREET_ADDRESS")
    options.to.mkdir()
    for file in sorted(TICKETS.glob("*.jsonl")):
        with (options.to / file.name).open("w") as signed:
            for ticket in map(json.loads, file.read_text().splitlines()):
                name = names.pop()  # So no test ticket has a name from training.
                prompt = f"{ticket['prompt']}\nRegards, {name}\n{generator.choice(addresses)}"
                print(
                    json.dumps({"prompt": prompt, "response": f"customer: {name}\n{ticket['response']}"}), file=signed
                )


if __name__ == "__main__":
    main()
