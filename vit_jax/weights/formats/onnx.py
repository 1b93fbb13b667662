"""ONNX files: normalised NCHW `pixel_values` to `logits`, or to `features` for a model with no head."""

import dataclasses
import io
import json
import logging
from typing import Any

import jax
import numpy as np

import vit_jax
from vit_jax import limits, storage
from vit_jax.errors import UserError
from vit_jax.weights import heads, layout, notes
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Tensors

try:
    import onnx
    from google.protobuf.message import DecodeError

    from vit_jax.weights.formats import onnx_graph, onnx_int8
except ModuleNotFoundError:
    raise UserError("ONNX needs the onnx extra: pip install onnx") from None

log = logging.getLogger(__name__)

LARGEST_FILE = 2**31 - 2**26  # Protocol buffers stop at 2 GiB, and the graph needs room too.
_IR_VERSION = 8  # The oldest with this opset; runtimes refuse newer versions than they know.


def write(weights: Weights, file_name: str, dtype: str = "float32") -> dict[str, bytes]:
    """The files by name. Weights too large for one file go in a second beside it."""
    if not heads.has_head(weights):
        log.info("The model has no trained head, so the ONNX graph gives its features.")
        params = {part: tree for part, tree in weights.params.items() if part != "head"}
        weights = dataclasses.replace(weights, params=params, labels=None, segmentation=False)
    classifier, preprocessing = weights.module(), weights.preprocessing

    def forward(variables: dict[str, Any], pixels: jax.Array) -> Any:
        outputs: Any = classifier.apply(layout.unflatten(variables), pixels.transpose(0, 2, 3, 1))
        return outputs.transpose(0, 3, 1, 2) if weights.segmentation else outputs

    arrays = {name: np.asarray(leaf, np.float32) for name, leaf in layout.flatten(weights.variables).items()}
    shape = (preprocessing.channels, *preprocessing.size)
    output = "logits" if weights.num_classes else "features"
    may_round = [name for name in arrays if dtype == "int8" and name.startswith("params/backbone/")]
    graph = onnx_graph.translate(forward, arrays, shape, "pixel_values", output, may_round)
    stored = [tensor for tensor in graph.initializer if tensor.name.partition("/")[0] in weights.variables]
    if may_round and all(tensor.name in arrays for tensor in stored):
        raise UserError("int8 is for dense layers, and this backbone has none; leave out --dtype.")
    # `read` needs every parameter, and onnxruntime warns of one that no node takes, such as a cancelled bias.
    taken = {name for node in graph.node for name in node.input}
    for name in sorted({tensor.name for tensor in stored} - taken):
        graph.node.append(onnx.helper.make_node("Identity", [name], [f"{name}/unused"]))
    files = {}
    if sum(len(tensor.raw_data) for tensor in stored) > LARGEST_FILE:
        files[f"{file_name}.data"] = _move_out(stored, f"{file_name}.data")
    model = onnx.helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", onnx_graph.OPSET)],
        producer_name="vit-jax",
        producer_version=vit_jax.__version__,
    )
    onnx.helper.set_model_props(model, {notes.KEY: json.dumps(notes.write(weights))})
    return {**files, file_name: model.SerializeToString()}


def _move_out(tensors: list[Any], location: str) -> bytes:
    file = io.BytesIO()
    for tensor in tensors:
        offset, length = file.tell(), file.write(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, location, offset, length)
        tensor.ClearField("raw_data")
    return file.getvalue()


def read(path: storage.Path) -> Weights:
    """Reads one of our own exports back, from its initializers and its note."""
    limits.check_file(path, copies=2)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise UserError(f"{path} is truncated, or is not an ONNX file; fetch or export it again.") from None
    properties = {entry.key: entry.value for entry in model.metadata_props}
    if notes.KEY not in properties:
        raise UserError(f"{path} is not a whole export from vit-jax, and no other ONNX file can be read.")
    noted = notes.parse(properties[notes.KEY], str(path))
    arrays = {tensor.name: _array(tensor, path) for tensor in model.graph.initializer}
    tensors = Tensors(str(path), arrays | onnx_int8.restored(arrays))
    num_classes = tensors.shape("params/head/bias", 1)[0] if "params/head/bias" in tensors else 0
    shapes = layout.flatten(layout.variable_shapes(noted.spec, noted.preprocessing, num_classes))
    variables = layout.unflatten({name: tensors.take(name, leaf.shape) for name, leaf in shapes.items()})
    return dataclasses.replace(
        noted, params=variables["params"], batch_stats=variables.get("batch_stats", {})
    )


def _array(tensor: Any, path: storage.Path) -> np.ndarray:
    if not tensor.external_data:
        return onnx.numpy_helper.to_array(tensor)
    place = {entry.key: entry.value for entry in tensor.external_data}
    beside = path.parent / storage.Path(place["location"]).name
    limits.check_file(beside, copies=1)
    try:
        with beside.open("rb") as file:
            file.seek(int(place["offset"]))
            stored = file.read(min(int(place["length"]), beside.stat().length))
            dtype = np.int8 if tensor.data_type == onnx.TensorProto.INT8 else np.float32
            return np.frombuffer(stored, dtype).reshape(tensor.dims)
    except (OSError, ValueError):
        raise UserError(
            f"{beside} is missing, or truncated at tensor {tensor.name!r}; export again."
        ) from None
