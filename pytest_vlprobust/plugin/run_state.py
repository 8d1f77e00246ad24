"""What one pytest run keeps. Each part is made when first needed, so that a run of other tests imports none of them."""

from typing import TYPE_CHECKING

import pytest

from pytest_vlprobust.errors import InputError

if TYPE_CHECKING:
    from pytest_vlprobust.plugin.applied_options import AppliedOptions
    from pytest_vlprobust.plugin.checked_options import CheckedOptions
    from pytest_vlprobust.plugin.models_and_data import ModelsAndData

_CHECKED = pytest.StashKey["CheckedOptions"]()
APPLIED = pytest.StashKey["AppliedOptions"]()
MODELS_AND_DATA = pytest.StashKey["ModelsAndData"]()
FAILURE = pytest.StashKey["tuple[pytest.TestReport, BaseException | None]"]()
# An attribute of test reports, which xdist carries to the controller.
RECORDS = "vlp_records"


def checked_options(config: pytest.Config) -> CheckedOptions:
    from pytest_vlprobust.plugin.checked_options import CheckedOptions

    if _CHECKED not in config.stash:
        try:
            config.stash[_CHECKED] = CheckedOptions(config)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_CHECKED]


def applied_options(config: pytest.Config) -> AppliedOptions:
    from pytest_vlprobust.plugin.applied_options import AppliedOptions

    if APPLIED not in config.stash:
        config.stash[APPLIED] = AppliedOptions(config, checked_options(config).policy)
    return config.stash[APPLIED]


def models_and_data(config: pytest.Config) -> ModelsAndData:
    from pytest_vlprobust.plugin.models_and_data import ModelsAndData

    if MODELS_AND_DATA not in config.stash:
        config.stash[MODELS_AND_DATA] = loader = ModelsAndData(config, checked_options(config))
        applied_options(config).model_checks.append(loader.loaded.check_not_left_changed)
    return config.stash[MODELS_AND_DATA]
