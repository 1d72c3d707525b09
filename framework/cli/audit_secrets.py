"""The part of `horseshoe audit` that plants secrets: it compares a run with pseudonyms and without."""

import json
import random
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from framework.audit.attacks import TextProbe
from framework.audit.link_simulator import LinkSimulator, single_rank_group
from framework.audit.planting import NAMES, PATTERN, make_secrets
from framework.audit.secrets import PlantedData, count_whole, read_secrets
from framework.audit.texts import microbatches
from framework.config.composition import compose, resolve
from framework.config.references import as_config
from framework.config.settings import PseudonymSettings, Settings
from framework.data.dataset import Dataset, load_dataset
from framework.data.rendering.pseudonyms.files import RULE_KINDS
from framework.data.rendering.pseudonyms.patterns import Pattern
from framework.data.rendering.pseudonyms.pseudonymizer import Pseudonymizer
from framework.data.samples import Sample
from framework.data.store.packing import Packed
from framework.errors import UserError
from framework.launch.checks.settings import Checked
from framework.launch.run import launch
from framework.model.hf.tokenizer import Tokenizer
from framework.reports.tables import number, table
from framework.runs.folder import Identity, RunFolder
from framework.system.terminal import console, print_warning

_SIDES = "without", "with"
_ON_THIS_MACHINE = {"site": "both", "address": None, "certs": None, "peer_name": None, "stay": False}


@dataclass(frozen=True)
class SecretAudit:
    """A run's samples with the same secrets planted in them, once as they are and once with pseudonyms."""

    sides: dict[str, PlantedData]
    tokenizer: Tokenizer
    is_own: bool
    """Whether the pseudonyms are the run's. If it has none, the audit shows what they would do."""

    @classmethod
    def of(
        cls,
        settings: Settings,
        checked: Checked,
        tokenizer: Tokenizer,
        dataset: Dataset,
        count: int,
        steps: int,
        val_samples: int,
    ) -> "SecretAudit":
        def load(pseudonymizer: Pseudonymizer | None) -> Dataset:
            data = replace(settings.data, pseudonyms=PseudonymSettings())
            return load_dataset(data, checked.data, tokenizer, checked.model, pseudonymizer)

        plain = treated = dataset
        if own := dataset.pseudonymizer:
            plain = load(None)
            names = own.names.listed if own.names else []
            matches = _pattern_matches(dataset, own)
        else:
            patterns = [Pattern("pattern", re.compile(PATTERN))]
            trial = Pseudonymizer(dataset.files_fingerprint.encode(), RULE_KINDS, patterns, NAMES)
            names = NAMES
            matches = [f"CUS-{n}" for n in random.Random(0).sample(range(10**6, 10**7), 1000)]
            try:
                treated = load(trial)
            except UserError as error:
                print_warning(f"Only the planted secrets get pseudonyms: {error}")
                treated = replace(dataset, text_format=replace(dataset.text_format, pseudonymizer=trial))
        secrets, held_out = (make_secrets(count, names, matches, seed) for seed in (0, 1))
        sides = {
            side: PlantedData.of(data, settings, tokenizer, secrets, held_out, steps, val_samples)
            for side, data in zip(_SIDES, (plain, treated), strict=True)
        }
        return cls(sides, tokenizer, own is not None)

    def measure(
        self,
        config: Mapping[str, Any],
        simulator: LinkSimulator,
        practice: Sequence[Packed],
        cut: tuple[int, int],
        steps: int,
    ) -> dict[str, Any]:
        """Returns each side's counts of whole secrets, and its validation loss before and after `steps`."""
        trained = self._trained_losses(config, steps) if steps else {}  # first, while this process holds no GPU
        console().print("Attacking the planted secrets", style="dim")
        results = {}
        with single_rank_group():
            probe = TextProbe.fitted(simulator, practice, simulator.first_cut(practice, cut[0]))
            for side, data in self.sides.items():
                texts = read_secrets(simulator, probe, cut[0], data.attacked, self.tokenizer)
                results[side] = {
                    "kinds": count_whole(data.attacked, texts),
                    "val_loss": simulator.loss(microbatches(data.val), *cut) if data.val else None,
                    "trained_val_loss": trained.get(side),
                }
        return results

    def _trained_losses(self, config: Mapping[str, Any], steps: int) -> dict[str, float]:
        """Trains on each side's samples, with both sites on this machine, and returns the validation losses."""
        losses = {}
        defaults = resolve(compose(["callbacks=[console,evaluate]", "callbacks.evaluate.before=false"]))
        for side, data in self.sides.items():
            console().print(f"\nTraining {side} pseudonyms, in a folder that is then deleted", style="bold")
            with tempfile.TemporaryDirectory() as scratch:
                files = {"path": _written(data.train, scratch, "train"), "val_path": _written(data.val, scratch, "val")}
                longest = config["data"]["max_length"]
                own = {"test_path": None, "shuffle": False, "max_length": longest, "cache_dir": f"{scratch}/cache"}
                length = {"steps": steps, "epochs": None, "skip_train": False, "resume": None}
                local = {
                    "data": defaults["data"] | files | own,
                    "callbacks": defaults["callbacks"],
                    "trainer": config["trainer"] | length | {"checkpoint_dir": None, "cloud_checkpoint_dir": None},
                    "link": config["link"] | _ON_THIS_MACHINE,
                }
                summary = launch(as_config({**config, **local}), RunFolder(Path(scratch, "run")), Identity("audit"))
            if summary["reason"]:
                print_warning(summary["reason"], "Stopped")
            losses[side] = summary["final"].get("val/loss")
        return losses

    def show(self, results: Mapping[str, Any], steps: int) -> None:
        say = console().print
        plain, treated = (results[side] for side in _SIDES)
        rows = [
            [kind, *map(str, (counts["planted"], counts["secrets"], other["secrets"], other["stand_ins"]))]
            for (kind, counts), other in zip(plain["kinds"].items(), treated["kinds"].values(), strict=True)
        ]
        losses = {"val_loss": "before training", **({"trained_val_loss": f"after {steps} steps"} if steps else {})}
        for key, when in losses.items():
            rows.append([f"validation loss {when}", "-", *(number(each[key], ".4f") for each in (plain, treated)), "-"])
        say("\nPlanted secrets that the probe reads whole, at this run's cuts")
        say(table(["secret", "planted", "without pseudonyms", "with pseudonyms", "their stand-ins"], rows))
        if not self.is_own:
            say(
                "\nThis run has no pseudonyms, so 'without' is what it leaks. 'With' has the rules that need no "
                "model, with names and a pattern of the audit's. To try the models too, add data.pseudonyms.kinds=all."
            )
        if plain["val_loss"] is None:
            say("For a validation loss, set data.val_path or data.val_fraction.")
        elif not steps:
            say("--steps N also trains with and without pseudonyms, and gives the loss after that.")


def _pattern_matches(dataset: Dataset, pseudonymizer: Pseudonymizer) -> list[str]:
    """What the run's patterns find most often in its data, if they also find it in other surroundings."""
    found = (text for kind, text, *_ in dataset.record_counts["train"].most_replaced if kind.startswith("pattern"))
    return [text for text in found if text not in pseudonymizer.replace(f" {text}.")]


def _written(samples: Sequence[Sample], folder: str, name: str) -> str:
    lines = (
        json.dumps({"input_ids": each.tokens.tolist(), "mask": each.mask.astype(int).tolist()}) for each in samples
    )
    file = Path(folder, f"{name}.jsonl")
    file.write_text("\n".join(lines))
    return str(file)
