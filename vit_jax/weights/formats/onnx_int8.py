"""Dense layers in eight-bit arithmetic, as standard ONNX operators.

The weights have a scale for each output. The activations have one for each token, which is found as the model
runs. So no sample images are needed, and an image's result does not depend on the rest of its batch.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from vit_jax.weights.formats.onnx_operators import Nodes, Value

_INTEGERS, _SCALES = "/int8", "/scales"  # Each follows a matrix's name, in the name of a part of it.
_ZERO, _TOP, _SMALLEST_STEP = (np.asarray(number, np.float32) for number in (0, 255, 1e-30))


class Rounded(NamedTuple):
    integers: np.ndarray  # int8 [inputs, outputs]
    scales: np.ndarray  # float32 [outputs]


def rounded(matrix: np.ndarray) -> Rounded:
    """Without VNNI, x86 adds the products of inputs 2i and 2i + 1 in 16 bits, which may saturate.

    They cannot if their weights add up to at most 128. That keeps more precision than weights of 7 bits.
    """
    pairs = matrix[:-1:2] + matrix[1::2]
    reach = np.maximum(np.abs(matrix).max(0), np.abs(pairs).max(0, initial=0))
    scales = np.where(reach > 0, reach / 127, 1).astype(np.float32)  # Rounding a pair may add one to its sum.
    return Rounded(np.rint(matrix / scales).astype(np.int8), scales)


def restored(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The matrices whose parts are in `stored`, as floats."""
    names = [name.removesuffix(_INTEGERS) for name in stored if name.endswith(_INTEGERS)]
    parts = {name: (stored[name + _INTEGERS], stored.get(name + _SCALES)) for name in names}
    return {
        name: integers * scales
        for name, (integers, scales) in parts.items()
        if scales is not None and scales.shape == integers.shape[1:]
    }


class Matrices:
    """The weights that may be rounded. Each is, once a dense layer multiplies by it."""

    def __init__(self, candidates: Mapping[str, np.ndarray]) -> None:
        self.candidates = candidates
        self._rounded: dict[str, Rounded] = {}

    def multiply(self, graph: Nodes, rows: Value, name: str) -> str:
        """Each row is about step * (levels - zero), where the levels are uint8."""
        if name not in self._rounded:
            self._rounded[name] = rounded(self.candidates[name])
        integers, scales = self._rounded[name]
        low = graph.node("Min", graph.node("ReduceMin", rows, axes=[1]), _ZERO)
        high = graph.node("Max", graph.node("ReduceMax", rows, axes=[1]), _ZERO)
        step = graph.node("Max", graph.node("Div", graph.node("Sub", high, low), _TOP), _SMALLEST_STEP)
        zero = graph.node("Round", graph.node("Div", graph.node("Neg", low), step))
        by_row = (graph.reshape(each, [-1]) for each in (step, graph.cast(zero, np.uint8)))
        levels = graph.node("QuantizeLinear", rows, *by_row, axis=0)
        sums = graph.cast(graph.node("MatMulInteger", levels, name + _INTEGERS), np.float32)
        product = graph.node("Mul", sums, graph.node("Mul", step, name + _SCALES))
        # onnxruntime's MatMulInteger takes only one zero for all rows, so theirs are taken off afterwards.
        column_sums = integers.sum(0, keepdims=True) * scales
        return graph.node("Gemm", graph.node("Mul", zero, step), -column_sums, product)

    def restorers(self, wanted: Collection[str]) -> list[onnx.NodeProto]:
        """Nodes that give rounded matrices back as floats, for a model that also uses them otherwise."""
        return [
            helper.make_node("DequantizeLinear", [name + _INTEGERS, name + _SCALES], [name], axis=1)
            for name in self._rounded
            if name in wanted
        ]

    def stored(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """`weights`, with the parts of each rounded matrix in its place."""
        arrays = {name: array for name, array in weights.items() if name not in self._rounded}
        for name, matrix in self._rounded.items():
            arrays[name + _INTEGERS], arrays[name + _SCALES] = matrix
        return arrays
