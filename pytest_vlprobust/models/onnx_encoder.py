"""One tower of an ONNX export, run by onnxruntime."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import onnxruntime
import torch
from torch import Tensor

# onnxruntime would print each error as well as raise it.
_ONLY_FATAL = 4


class Input(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """None where any length will do."""


@dataclass(repr=False, eq=False)
class OnnxEncoder:
    """It holds its files' contents, not their paths, so that a pickle of it runs on another machine."""

    source: str
    """Its file, for messages."""
    graph: bytes
    """A serialised model whose one output is the embedding."""
    external_data: dict[str, bytes]
    inputs: dict[str, Input]
    mixes_rows: bool
    """Whether one row's result would depend on the others in its batch."""

    def __call__(self, given: Mapping[str, Tensor]) -> Tensor:
        """Float32, with a row for each row given. Tensors that the graph does not take are ignored."""
        arrays = {name: given[name].numpy().astype(each.dtype, copy=False) for name, each in self.inputs.items()}
        count = len(next(iter(arrays.values())))
        fixed = next(iter(self.inputs.values())).shape[0]
        step = 1 if self.mixes_rows else fixed or count
        options = onnxruntime.RunOptions()
        options.log_severity_level = _ONLY_FATAL
        results = []
        for start in range(0, count, step):
            rows = np.arange(start, min(start + step, count))
            filled = np.resize(rows, fixed or len(rows))  # A fixed batch is filled with repeats.
            (output,) = self.session.run(None, {name: array[filled] for name, array in arrays.items()}, options)
            results.append(output[: len(rows)])
        return torch.from_numpy(np.concatenate(results)).float()

    @cached_property
    def session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL
        options.intra_op_num_threads = torch.get_num_threads()
        # Torch runs between the calls, and spinning threads would take its cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.inter_op.allow_spinning", "0")
        if self.external_data:
            contents = list(self.external_data.values())
            options.add_external_initializers_from_files_in_memory(
                list(self.external_data), contents, [len(each) for each in contents]
            )
        providers: list[Any] = ["CPUExecutionProvider"]
        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": "0"}))
        return onnxruntime.InferenceSession(self.graph, options, providers)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # It never changes, and a second session would hold the weights again.
