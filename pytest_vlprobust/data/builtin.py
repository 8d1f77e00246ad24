"""The built-in readers, behind the same hook as anyone's."""

import json
from pathlib import Path

from pytest_vlprobust.data.samples import Dataset, Hypothesis, Phrase, Sample
from pytest_vlprobust.errors import InputError

SAMPLE_SET = Path(__file__).parent / "sample" / "labels.json"


def pytest_vlp_load_data(spec: str, images: Path | None) -> Dataset:
    path = SAMPLE_SET if spec == "sample" else Path(spec)
    if not path.is_file():
        raise InputError(f"there is no data at {spec!r}. Give `sample` or an annotation file.")
    content = json.loads(path.read_bytes())
    samples = [
        Sample(
            Path(row["image"]).stem,
            (images or path.parent) / row["image"],
            tuple(row.get("captions") or row["caption"]),
            row.get("label"),
            tuple(Hypothesis(**hypothesis) for hypothesis in row.get("hypotheses", ())),
            tuple(Phrase(phrase["text"], tuple(phrase["box"])) for phrase in row.get("phrases", ())),
        )
        for row in (content["samples"] if isinstance(content, dict) else content)
    ]
    return Dataset(samples, name="sample" if spec == "sample" else path.name)
