"""The hooks' plugin manager, which works with or without pytest."""

from collections import ChainMap
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import pluggy

from pytest_vlprobust import hookspec
from pytest_vlprobust.errors import InputError, unknown

ENTRY_POINT_GROUP = "vlprobust"
HOOK_PREFIX = "pytest_vlp_"

# Of the pytest runs in this process. Their conftests and plugins may hold our hooks.
pytest_managers: list[pluggy.PluginManager] = []
# For each of those runs, a function that gives its `AppliedOptions`, so that `Result.check` follows its options.
hosts: list[Callable[[], Any]] = []


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # As in pytest, the name is enough to make a function a hook.
        if not name.startswith(HOOK_PREFIX):
            return None
        return super().parse_hookimpl_opts(plugin, name) or {}


@cache
def _manager(built_in: ModuleType, plugins: tuple[object, ...]) -> _Manager:
    manager = _Manager("pytest")
    manager.add_hookspecs(hookspec)
    # Later plugins are asked first, so the built-in ones have the last word.
    manager.register(built_in)
    manager.load_setuptools_entrypoints(ENTRY_POINT_GROUP)
    for plugin in plugins:
        if not manager.is_registered(plugin):
            manager.register(plugin, name=str(id(plugin)))
    return manager


def _caller(hook: str, built_in: ModuleType) -> Any:
    plugins = tuple(each.plugin for run in pytest_managers for each in getattr(run.hook, hook).get_hookimpls())
    return getattr(_manager(built_in, plugins).hook, hook)


def call(hook: str, built_in: ModuleType, **arguments: object) -> Any:
    """Call a hook of `hookspec` on every plugin, and last on the module with the built-in answers."""
    return _caller(hook, built_in)(**arguments)


def is_extended(hook: str, built_in: ModuleType) -> bool:
    return len(_caller(hook, built_in).get_hookimpls()) > 1


def named(kind: str, name: object, hook: str, built_in: ModuleType) -> Any:
    """From a hook that gives things by name."""
    known = ChainMap(*call(hook, built_in))
    if not isinstance(name, str) or name not in known:
        raise unknown(kind, name, known)
    return known[name]


def named_class(kind: str, name: object, hook: str, built_in: ModuleType, base: type) -> Any:
    """The same for classes, whose own `name` goes into baselines and the cache."""
    found = named(kind, name, hook, built_in)
    if not (isinstance(found, type) and issubclass(found, base) and getattr(found, "name", None) == name):
        raise InputError(f"{hook} must give for {name!r} a subclass of {base.__name__} that has name = {name!r}.")
    return found
