"""Which tests are ours."""

import pytest

MARKER = "vlp_robust"
FIXTURES = frozenset({"vlp_model", "vlp_data", "vlp_result", "vlp_evaluate"})


def is_ours(item: pytest.Item) -> bool:
    return item.get_closest_marker(MARKER) is not None or not FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = list(metafunc.definition.iter_markers(MARKER))
    if marks or not {"vlp_model", "vlp_evaluate"}.isdisjoint(metafunc.fixturenames):
        from pytest_vlprobust.plugin.parametrizing import parametrize

        parametrize(metafunc, marks)
