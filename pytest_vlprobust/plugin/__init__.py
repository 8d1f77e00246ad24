"""The pytest plugin: the only part of the package that knows pytest.

Every pytest run in the environment loads this, so what it imports at the top must stay light.
"""

import pytest

from pytest_vlprobust import hookspec, registry
from pytest_vlprobust.plugin import options
from pytest_vlprobust.plugin.options import pytest_addoption

__all__ = ["pytest_addoption"]

# Each comes after those that it imports, or pytest warns that it could not rewrite them.
pytest_plugins = [f"{__name__}.{name}" for name in ("collection", "fixtures", "baselines", "reporting", "workers")]


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspec)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "vlp_robust(attack, eps, ...): attack a vision-language model, and gate on it")
    if options.any_given(config):
        options.settings(config)


def pytest_plugin_registered(plugin: object, manager: pytest.PytestPluginManager) -> None:
    hooks = manager.get_hookcallers(plugin) or ()
    if any(hook.name.startswith(registry.HOOK_PREFIX) for hook in hooks):
        registry.pytest_plugins_with_hooks.append((manager, plugin))


def pytest_unconfigure(config: pytest.Config) -> None:
    plugins = registry.pytest_plugins_with_hooks
    plugins[:] = [entry for entry in plugins if entry[0] is not config.pluginmanager]
