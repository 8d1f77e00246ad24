"""`py:MODULE:FACTORY[:ARG]`: a model that the user's own code builds."""

import sys
from annotationlib import Format
from importlib import import_module, invalidate_caches
from inspect import signature
from pathlib import Path
from types import ModuleType

from torch import nn

from pytest_vlprobust.capabilities import Generates, can
from pytest_vlprobust.errors import InputError, unknown
from pytest_vlprobust.models.not_torch import as_module


def load_factory(target: str) -> nn.Module:
    """Call the factory. An error in the user's code keeps its traceback."""
    module_name, _, rest = target.partition(":")
    factory_name, has_argument, argument = rest.partition(":")
    if not factory_name or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f"cannot read 'py:{target}'. Write py:MODULE:FACTORY[:ARG], as in py:zoo.models:build.")
    if module_name.endswith(".py") and Path(module_name).is_file():
        raise InputError(f"py: takes a module's name, without .py: py:{module_name.removesuffix('.py')}:{rest}.")
    module = _import(module_name)
    factory = getattr(module, factory_name, None)
    if factory is None:
        offered = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise unknown("factory", factory_name, offered)
    arguments = [argument] if has_argument else []
    try:
        signature(factory, annotation_format=Format.STRING).bind(*arguments)
    except TypeError as error:
        raise InputError(f"cannot call py:{target}: {error}. Write py:MODULE:FACTORY[:ARG].") from error
    model = factory(*arguments)
    try:
        built = as_module(model)
    except InputError as error:
        raise InputError(f"py:{target}: {error}") from None
    return built.eval() if can(model, Generates) else built.cpu().eval()


def _import(name: str) -> ModuleType:
    # `pytest` leaves the working directory off the path. It stays on, for imports that the module makes later.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    invalidate_caches()
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"there is no module {name!r} in {Path.cwd()} or among the installed packages.") from error
