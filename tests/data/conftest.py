import pytest

from tests.data.writers import write_photos


@pytest.fixture(scope="session", autouse=True)
def private_datasets_cache(tmp_path_factory):
    import datasets

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


@pytest.fixture
def folder(tmp_path):
    """A folder with a.jpg, b.jpg and c.jpg."""
    write_photos(tmp_path / "set", ["a.jpg", "b.jpg", "c.jpg"])
    return tmp_path / "set"
