"""The command-line options, each with an ini twin."""

from typing import Literal

import pytest

from pytest_vlprobust.errors import unknown

_Kind = Literal["string", "linelist", "bool", "int", "float"]
OPTIONS: dict[str, tuple[_Kind, str, str]] = {
    "model": ("linelist", "[TASK=]SPEC", "a model to test, such as siglip, hf:DIR or py:MODULE:FACTORY. Repeatable"),
    "data": ("linelist", "[TASK=]SPEC", "an annotation file, a folder or hf:ID[:SPLIT]. Default: the sample set"),
    "surrogate": ("string", "SPEC", "the model that gives the gradients, for a model under test that has none"),
    "images": ("string", "DIR", "where the annotation file's images are"),
    "columns": ("string", "ROLE=NAME,...", "which column holds what, such as image=photo,caption=description"),
    "samples": ("int", "N", "how many images to attack. Default: all"),
    "seed": ("int", "N", "the seed of the attacks. Default: 0"),
    "max_asr": ("float", "FRACTION", "fail above this attack success rate"),
    "max_regression": ("float", "FRACTION", "with a baseline, the loss that is tolerated"),
    "device": ("string", "DEVICE", "auto (CUDA, else MPS, else the CPU), cpu, cuda, cuda:N or mps"),
    "precision": ("string", "NAME", "of the search: auto, fp32, bf16, fp16 or int8. The judge runs as it was given"),
    "batch_size": ("int", "N", "the most images, or texts, in one call of the model. Default: fitted to memory"),
    "json": ("string", "FILE", "write the results as JSON"),
    "html": ("string", "FILE", "write a self-contained HTML report"),
    "export": ("string", "DIR", "write the attacked images and captions"),
    "save": ("string", "FILE", "record a baseline"),
    "compare": ("string", "FILE", "gate against a baseline"),
    "cache_dir": ("string", "DIR", "where crafted inputs are kept. Default: the user's cache folder"),
    "no_cache": ("bool", "", "neither reuse nor keep crafted inputs"),
    "ray": ("string", "local|ADDRESS", "spread each evaluation over a Ray cluster"),
}


REPORTS = ("json", "html", "export")


def flag(name: str) -> str:
    return "--vlp-" + name.replace("_", "-")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vlprobust", "adversarial robustness of vision-language models")
    for name, (kind, metavar, description) in OPTIONS.items():
        if kind == "bool":
            group.addoption(flag(name), action="store_true", default=None, help=description)
        else:
            action, convert = "append" if kind == "linelist" else "store", {"int": int, "float": float}.get(kind, str)
            group.addoption(flag(name), action=action, type=convert, metavar=metavar, help=description)
        parser.addini(f"vlp_{name}", description, type=kind, default=None)


def given(config: pytest.Config, name: str) -> object:
    """An option's value from the command line, else from the ini file, else None."""
    if (value := config.getoption(f"vlp_{name}")) is not None:
        return value
    try:
        return config.getini(f"vlp_{name}")
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"vlp_{name} in the ini file cannot be read: {error}") from None


def typed_values(config: pytest.Config, name: str) -> list[str]:
    """An option's values on the command line itself, and not in `addopts`."""
    words = list(map(str, config.invocation_params.args))
    pairs = zip((word.partition("=") for word in words), [*words[1:], ""], strict=False)
    return [value if joined else following for (word, joined, value), following in pairs if word == flag(name)]


def is_typed(config: pytest.Config, name: str) -> bool:
    return bool(typed_values(config, name))


def any_given(config: pytest.Config) -> bool:
    return any(given(config, name) is not None for name in OPTIONS)


def forbids_properties(config: pytest.Config) -> bool:
    """Whether the user asked for JUnit files of the xunit2 schema, which has no place for a test's properties."""
    in_ini = config._inicfg if hasattr(config, "_inicfg") else config.inicfg
    is_chosen = "junit_family" in (*in_ini, *_overridden(config))
    return bool(is_chosen and config.getoption("xmlpath", None) and config.getini("junit_family") == "xunit2")


def _overridden(config: pytest.Config) -> list[str]:
    return [each.partition("=")[0] for each in config.getoption("override_ini") or ()]


def check_names(config: pytest.Config) -> None:
    """Pytest only warns of an unknown ini key, and an empty value is what an unset CI variable leaves."""
    for key in (*config._get_unknown_ini_keys(), *_overridden(config)):
        if key.lower().startswith(("vlp_", "vlp-", "--vlp-", "vlprobust")):
            try:
                config.getini(key)
            except ValueError:
                if key.removeprefix("vlp_") not in OPTIONS:
                    raise pytest.UsageError(str(unknown("ini key", key, (f"vlp_{name}" for name in OPTIONS)))) from None
    for name in OPTIONS:
        value = config.getoption(f"vlp_{name}")
        if any(
            str(each).strip() == "" or str(each).endswith("=")
            for each in (value if isinstance(value, list) else [value])
        ):
            raise pytest.UsageError(f"{flag(name)} was given no value.")
    if len(set(typed_values(config, "compare"))) > 1:
        raise pytest.UsageError("--vlp-compare takes one baseline. Run once for each.")
