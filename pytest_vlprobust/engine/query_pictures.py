"""The pictures that explain a query. They are made on request, since few queries are ever shown."""

from pytest_vlprobust.gate.measurement import Evidence, Query
from pytest_vlprobust.runtime.isolation import Isolation
from pytest_vlprobust.runtime.model_input_images import Pixels, as_pixels
from pytest_vlprobust.runtime.runner import Runner
from pytest_vlprobust.tasks.base import Task


def evidence_for(pixels: Pixels, task: type[Task], judge: Runner, query: Query) -> Evidence:
    position_of = pixels.data.position_of
    clean = pixels.original(position_of[query.sample])
    if query.kind in task.kinds_answered_by_images and query.answer:
        return Evidence(clean, rival_image=pixels.original(position_of[query.answer]))
    if not task.has_boxes:
        return Evidence(clean)
    if judge.joint:
        return Evidence(clean, window=pixels.window(position_of[query.sample]))
    with Isolation(pixels.model, pixels.device).active():
        clean_heat, heat = (
            task.heat_map(judge, as_pixels([image], pixels.device), texts).numpy(force=True)
            for image, texts in ((clean, query.clean_texts), (query.witness.image, query.texts))
        )
    return Evidence(clean, clean_heat=clean_heat, heat=heat, window=pixels.window(position_of[query.sample]))
