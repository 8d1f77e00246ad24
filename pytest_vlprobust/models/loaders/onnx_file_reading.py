"""Reading one tower from an ONNX file, with the external data that it needs and nothing of any other tower."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx
from google.protobuf.message import DecodeError

from pytest_vlprobust.errors import InputError, first_line
from pytest_vlprobust.models.onnx_encoder import Input, OnnxEncoder

Tower = Literal["image", "text"]

_INPUT_RANKS = {"image": 4, "text": 2}
# These take one scale from the whole batch.
_DYNAMIC_QUANTISERS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_LFS_POINTER = b"version https://git-lfs"


def read_encoder(file: Path, tower: Tower, outputs: Sequence[str] | None) -> OnnxEncoder:
    """The part of the graph that gives the first of `outputs` that it has, or its own first output if that is None."""
    model = _parsed(file)
    graph = model.graph
    if not any(len(each.shape) == _INPUT_RANKS[tower] for each in _inputs(graph).values()):
        raise InputError(
            f"{file} is no {tower} encoder: it takes {', '.join(_inputs(graph))}. "
            "Check whether the image and text encoders' files are swapped."
        )
    offered = [each.name for each in graph.output]
    output = next((name for name in outputs or offered if name in offered), None)
    if output is None:
        raise InputError(
            f"{file} has no projected {tower} embedding: it gives {', '.join(offered)}, "
            f"and not {' or '.join(outputs or ())}. Export the encoder with its pooling and its projection."
        )
    _keep_only(graph, output)
    encoder = OnnxEncoder(
        source=str(file),
        graph=model.SerializeToString(),
        external_data=_external_data(file, graph),
        inputs=_inputs(graph),
        mixes_rows=any(node.op_type in _DYNAMIC_QUANTISERS for each in _graphs(graph) for node in each.node),
    )
    try:
        encoder.session  # noqa: B018
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise InputError(
            f"onnxruntime cannot load {file}. Try another variant or a newer onnxruntime. It says: {first_line(error)}"
        ) from error
    return encoder


def read_whole(file: Path) -> bytes:
    content = file.read_bytes()
    if content.startswith(_LFS_POINTER):
        raise InputError(f"{file} is a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
    return content


def _parsed(file: Path) -> onnx.ModelProto:
    damaged = InputError(f"{file} cannot be read as ONNX. It may be cut short or damaged: download or export it again.")
    try:
        model = onnx.load_model_from_string(read_whole(file))
    except DecodeError as error:
        raise damaged from error
    if not model.graph.output:  # An empty file is a valid message.
        raise damaged
    return model


def _inputs(graph: onnx.GraphProto) -> dict[str, Input]:
    weights = {each.name for each in graph.initializer}  # Old exporters list these as inputs too.
    types = {each.name: each.type.tensor_type for each in graph.input if each.name not in weights}
    return {
        name: Input(
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type),
            tuple(axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim),
        )
        for name, kind in types.items()
    }


def _keep_only(graph: onnx.GraphProto, output: str) -> None:
    """onnxruntime runs every node, whichever outputs are asked for."""
    makers = {name: node for node in graph.node for name in node.output if name}
    needed, waiting = set(), [output]
    while waiting:
        name = waiting.pop()
        if name not in needed:
            needed.add(name)
            waiting += _names_read(makers[name]) if name in makers else ()
    needed.discard("")  # The name of an optional value that is left out.
    _drop(graph.node, [needed.isdisjoint(node.output) for node in graph.node])
    _drop(graph.output, [each.name != output for each in graph.output])
    for values in (graph.input, graph.initializer, graph.value_info):
        _drop(values, [each.name not in needed for each in values])


def _drop(items: Any, unwanted: list[bool]) -> None:
    for index in reversed(range(len(unwanted))):
        if unwanted[index]:
            del items[index]


def _names_read(node: onnx.NodeProto) -> list[str]:
    """A branch or a loop's body may read any value around it."""
    inner = [name for graph in _subgraphs(node) for each in graph.node for name in each.input]
    return [*node.input, *inner]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        yield from _subgraphs(node)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def _external_data(file: Path, graph: onnx.GraphProto) -> dict[str, bytes]:
    """The contents of each file that holds weights for the graph, by the name that the graph gives it."""
    ends: dict[str, int] = {}
    for each in _graphs(graph):
        for tensor in (*each.initializer, *(attribute.t for node in each.node for attribute in node.attribute)):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                place = {entry.key: entry.value for entry in tensor.external_data}
                end = int(place.get("offset", 0)) + int(place.get("length", 0))
                ends[place["location"]] = max(end, ends.get(place["location"], 0))
    contents = {}
    for name, end in ends.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{file} keeps weights in {name}, outside its folder. Export it with its data beside it.")
        data = file.parent / name
        if not data.is_file():
            raise InputError(f"{file} keeps weights in {data}, which is missing. Download or copy that file too.")
        contents[name] = read_whole(data)
        if len(contents[name]) < end:
            raise InputError(f"{data} is cut short: {file.name} needs {end} bytes of it. Download or copy it again.")
    return contents
