"""The folder of `--vlp-export`, of which one result is read."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_vlprobust.data.label_checks import first_few, shortened
from pytest_vlprobust.data.readers.dataset_builder import Request
from pytest_vlprobust.data.readers.exported_samples import ExportedSamples
from pytest_vlprobust.data.readers.text_decoding import expecting, parse_json, read_bytes, read_text
from pytest_vlprobust.data.samples import DEFAULT_TEMPLATES, Dataset
from pytest_vlprobust.errors import InputError, UnsupportedTaskError

# As exports on disk have them. The writer cannot import these, since every pytest run loads it.
MANIFEST, FORMAT = "manifest.json", 1
_SIGNATURE = re.compile(rb'"written_by":\s*"pytest-vlprobust"')
_RESULTS_TO_LIST = 40

Results = dict[int, dict[str, Any]]
"""By their places in the manifest, from 1."""


def is_manifest(path: Path) -> bool:
    return path.name == MANIFEST and path.is_file() and bool(_SIGNATURE.search(read_bytes(path)))


def read_export(manifest: Path, request: Request, name: str) -> Dataset:
    content = parse_json(read_text(manifest), manifest)
    with expecting(manifest, "the manifest as it was exported"):
        if content["format"] != FORMAT:
            raise InputError(f"{manifest} has format {content['format']}, not {FORMAT}. Upgrade pytest-vlprobust.")
        results = dict(enumerate(content["results"], 1))
        number = _choose(results, request, manifest)
        result = results[number]
        exported = ExportedSamples(result, manifest.parent.absolute())
        samples = exported.samples()
        notes = [f"Read the attacked inputs of {_described(result)}, from an export."]
        if len(results) > 1:
            notes.append(f"Left out the export's other results: {first_few(sorted(results.keys() - {number}))}.")
        notes += [f"{what}: {first_few([*places])}." for what, places in exported.notes.items()]
        return Dataset(
            samples, name, result.get("classes", ()), result.get("templates", DEFAULT_TEMPLATES), tuple(notes)
        )


def _described(result: dict[str, Any]) -> str:
    attack = " at ".join(filter(None, [result["attack"], result["eps"]]))
    return f"{result['test']} ({result['model']}, {result['task']}, {attack})"


def _choose(results: Results, request: Request, manifest: Path) -> int:
    """Results are never joined: they differ in budget, model or data, so their mixture would measure nothing."""
    if not results:
        raise InputError(
            f"{manifest} holds no results. Its run judged nothing, or has not ended, "
            "or this run is exporting to the same folder, which replaces the manifest."
        )
    fitting = _named(results, request.split) if request.split else results
    if not fitting:
        raise InputError(f"{manifest} has no result {request.split!r}. It has:", _listed(results))
    # A property's counterexample is saved with no labels, and with no tie to score it by.
    if not (labelled := {number: result for number, result in fitting.items() if "tie" in result}):
        raise InputError(f"{manifest}: a property's counterexample has no labels, so it cannot be read as data.")
    if len(labelled) > 1 and request.task:
        labelled = {number: result for number, result in labelled.items() if result["task"] == request.task}
    if not labelled:
        raise UnsupportedTaskError(f"the export in {manifest.parent} has no result for {request.task}.")
    if len(labelled) > 1:
        raise InputError(
            f"{manifest} holds {len(labelled)} results, and they are not mixed. Choose one by ending the data spec "
            f"with its number or its test's name, as in ':{min(labelled)}'.",
            _listed(labelled),
        )
    return min(labelled)


def _named(results: Results, name: str) -> Results:
    def names(number: int, test: str) -> Sequence[str]:
        function, bracket, parameters = test.partition("[")
        function = function.rpartition("::")[2]
        return str(number), test, function, function + bracket + parameters

    return {number: result for number, result in results.items() if name in names(number, result["test"])}


def _listed(results: Results) -> list[str]:
    return shortened([f"{number}: {_described(result)}" for number, result in results.items()], _RESULTS_TO_LIST)
