"""Loading from the Hugging Face hub or a folder: quietly, and with one clear error when it cannot be done."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from pytest_vlprobust.errors import InputError, first_line
from pytest_vlprobust.models.loaders.weight_files import check_keys

_PROBE_SECONDS = 5
_LONGEST_TIMEOUT_SECONDS = 2**31 // 1000


def from_hub[T](loader: Callable[..., T], name: str, **options: Any) -> T:
    """Call `loader(name, local_files_only=..., **options)`, where `name` is a hub repository or a folder."""
    settings = huggingface_hub.constants
    # The hub's client overflows on a longer one, which is a way to ask for none.
    settings.HF_HUB_ETAG_TIMEOUT = min(settings.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT_SECONDS)
    offline = not Path(name).is_dir() and not _answers(settings.ENDPOINT)
    with loading(name):
        try:
            return loader(name, local_files_only=offline, **options)
        except RepositoryNotFoundError as error:
            raise InputError(
                f"cannot load {name}: the hub has no such repository, or it needs a token (`hf auth login`)."
            ) from error
        except OSError as error:
            if offline:
                raise InputError(_not_cached(name, options.get("revision"))) from error
            raise


@contextmanager
def loading(source: object) -> Iterator[None]:
    """While a library loads `source`: it is quiet, any error is an `InputError`, and the global generator is kept."""
    try:
        with quiet(), torch.random.fork_rng(devices=[]):  # Building a model draws weights, then overwrites them.
            yield
    except InputError:
        raise
    except Exception as error:  # The libraries raise a dozen types, which vary by version.
        raise InputError(f"cannot load {source}: {first_line(error)}") from error


def load_pretrained(
    model_class: Any, name: str, unused: Collection[str] = (), revision: str | None = None, dtype: Any = torch.float32
) -> Any:
    """A transformers model in eval mode, with every weight taken from the checkpoint.

    `unused` lists the prefixes of weights that the checkpoint may hold and the model need not read.
    """
    model, report = from_hub(
        model_class.from_pretrained,
        name,
        revision=revision,
        dtype=dtype,
        trust_remote_code=False,
        key_mapping={r"^module\.": "", r"^_orig_mod\.": ""},  # Saved while wrapped for training.
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # So that they are reported by name, below.
    )
    check_keys(
        name,
        missing=report["missing_keys"],
        unused=[key for key in report["unexpected_keys"] if not key.startswith(tuple(unused))],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
    )
    return model.eval()


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """A transformers tokenizer that has its vocabulary."""
    from transformers import AutoTokenizer

    tokenizer = from_hub(AutoTokenizer.from_pretrained, name, revision=revision, trust_remote_code=False)
    check_vocabulary(tokenizer, name)
    return tokenizer


def check_vocabulary(tokenizer: Any, name: str) -> None:
    """Without its files, transformers makes a tokenizer that reads every word as unknown."""
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # Some start with a word-boundary piece too.
        raise InputError(f"cannot load {name}: its tokenizer files are missing. Save or download them with the model.")


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the libraries' warnings, logs and progress bars. What matters in them is checked and raised."""
    from transformers.utils.logging import set_tqdm_hook

    with warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        restore.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        hook = set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **{**kwargs, "disable": True}))
        restore.callback(set_tqdm_hook, hook)
        if not are_progress_bars_disabled():
            restore.callback(enable_progress_bars)
            disable_progress_bars()
        yield


@cache
def _answers(endpoint: str) -> bool:
    """One short request, since the hub's client retries each file for half a minute when there is no network."""
    try:
        return bool(huggingface_hub.get_session().head(endpoint, timeout=_PROBE_SECONDS).status_code < 500)
    except Exception:  # Offline mode, or any error of the HTTP library.
        return False


def _not_cached(name: str, revision: str | None) -> str:
    name += f" at revision {revision}" if revision else ""
    return (
        f"cannot load {name}: it is not a folder or in the Hugging Face cache, and the hub cannot be reached. "
        "Check the network and HF_HUB_OFFLINE, or run `vlprobust prefetch` where there is one."
    )
