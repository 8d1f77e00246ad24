"""Annotations the size of COCO's load in under 10 seconds, with every image checked to exist."""

import os

import pytest

from pytest_vlprobust.data import load_data
from tests.data import writers

IMAGES = int(os.environ.get("VLP_BENCHMARK_IMAGES", 120_000))
CAPTIONS_PER_IMAGE = 5
LIMIT_SECONDS = 10


@pytest.fixture(scope="module")
def coco_sized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    (folder / "train2017").mkdir()
    captions = {
        f"train2017/{image:012}.jpg": [
            f"A man, number {image}, rides red bicycle {caption} down a street."
            for caption in range(CAPTIONS_PER_IMAGE)
        ]
        for image in range(IMAGES)
    }
    for name in captions:
        (folder / name).touch()  # Empty, so that a reader which decoded one would fail.
    return folder, captions


@pytest.mark.parametrize(
    "write",
    [writers.coco, writers.karpathy, writers.albef, writers.flickr8k, writers.flickr_token, writers.metadata_jsonl],
)
def test_load_coco_sized_annotations(benchmark, coco_sized, write):
    spec = write(*coco_sized)
    spec = spec / "metadata.jsonl" if spec.is_dir() else spec  # The formats share one folder.
    data = benchmark.pedantic(load_data, args=(spec,), rounds=3)
    captions = sum(len(sample.captions) for sample in data)
    benchmark.extra_info.update(images=len(data), captions=captions)
    assert (len(data), captions) == (IMAGES, IMAGES * CAPTIONS_PER_IMAGE)
    assert benchmark.stats["median"] < LIMIT_SECONDS
