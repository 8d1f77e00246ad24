"""The rows of the tables, and how each was run.

published.csv has the figures of Zhang, Yi and Sang, "Towards Adversarial Attack on Vision-Language Pre-training
Models", ACM MM 2022 (arXiv 2206.09391). Each is a drop: clean less adversarial accuracy, in points.
"""

import csv
from pathlib import Path
from typing import Any, NamedTuple

RECALLS = ("TR@1", "TR@5", "TR@10", "IR@1", "IR@5", "IR@10")
PERTURBED = {"Text": "bert-attack", "Image": "pgd", "Bi": "vanilla"}


class DataSet(NamedTuple):
    task: str
    files: tuple[str, ...]
    """The annotation files that its folder may hold, the one that is preferred first."""
    images: int | None = None
    """The size of the test set, where the paper gives it."""


DATA_SETS = {
    "flickr30k": DataSet("retrieval", ("flickr30k_test.json", "dataset_flickr30k.json"), 1000),
    "coco": DataSet("retrieval", ("coco_test.json", "coco_karpathy_test.json", "dataset_coco.json"), 5000),
    "snli-ve": DataSet("entailment", ("ve_test.json", "snli_ve_test.jsonl")),
    "refcoco+": DataSet("grounding", ("refs(unc).p", "refcoco+/refs(unc).p")),
}
# Each checkpoint, with the spec that downloads it. The paper's entailment weights have no direct link.
MODELS = {
    "albef-flickr30k": "albef",
    "albef-coco": "albef-coco",
    "albef-refcoco+": "albef",
    "albef-snli-ve": None,
    "tcl-snli-ve": None,
    "clip-vit": "clip-vit",
    "clip-cnn": "clip-cnn",
}


class Row(NamedTuple):
    table: int
    model: str
    data: str
    split: str
    attack: str
    """As the paper names it."""
    drops: dict[str, float]

    @property
    def id(self) -> str:
        parts = f"table{self.table}", self.model.removesuffix(f"-{self.data}"), self.data, self.split, self.attack
        return "-".join(filter(None, parts)).replace(" ", "-")

    @property
    def task(self) -> str:
        return DATA_SETS[self.data].task

    @property
    def arguments(self) -> dict[str, Any]:
        """A baseline's name is enough, since an attack's defaults are the paper's for the model and task."""
        perturbed, _, setting = self.attack.partition("@")
        if not setting:
            return {"attack": self.attack.lower().replace("co-attack", "coattack").replace(" ", "-")}
        target, pooling = setting.lower().split("_")
        return {"attack": PERTURBED[perturbed], "target": target, "pooling": pooling}

    @property
    def judged(self) -> bool:
        """Fooling VQA's settings were never published, so ours cannot be held to its figures."""
        return self.attack != "Fooling VQA"

    @property
    def caveat(self) -> str | None:
        """What is known against reproducing this row."""
        if self.table == 8:
            return "The released code cannot run Table 8, so its attacks follow the paper's description."
        if self.table == 5:
            return "A user of the released code could not reproduce Table 5 either."
        if self.model == "albef-flickr30k" and self.attack in ("SSAP", "Image@Multi_full"):
            return "SSAP in Table 7 is Image@Multi_full in Table 2, yet the paper's rows are up to 8.6 points apart."
        return None


def _read(path: Path) -> list[Row]:
    rows = []
    for table, model, data, split, attack, drops in list(csv.reader(path.read_text().splitlines()))[1:]:
        metrics = RECALLS if DATA_SETS[data].task == "retrieval" else ("accuracy",)
        rows.append(
            Row(int(table), model, data, split, attack, dict(zip(metrics, map(float, drops.split()), strict=True)))
        )
    return rows


ROWS = _read(Path(__file__).with_name("published.csv"))
