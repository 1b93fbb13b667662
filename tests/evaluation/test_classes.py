import numpy as np
import pytest

from vit_jax.data import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import model_spec
from vit_jax.weights import Weights
from vit_jax.weights.classes import match_classes

IMAGENET = ["tench, Tinca tinca", *(f"thing {index}" for index in range(1, 1000))]


def head(labels, count=None, order=""):
    params = {"head": {"bias": np.zeros(count or len(labels))}}
    return Weights(
        model_spec("B/16"), params, Preprocessing(), labels=labels and tuple(labels), class_order=order
    )


@pytest.mark.parametrize(
    ("names", "model", "expected"),
    [
        (["ant", "cat"], head(["cat", "bee", "ant"]), [2, 0]),
        (["Polar_Bear", "cafe\u0301"], head(["caf\u00e9", "ice bear, polar bear"]), [1, 0]),
        (["Cat", "cat"], head(["cat", "Cat"]), [1, 0]),
        (["crane", "crane"], head(["crane", "crane"]), [0, 1]),
        (["5", "10"], head(["10", "1", "5"]), [2, 0]),
        (["0", "2"], head(["cat", "bee", "ant"]), [0, 2]),
        (["n01443537", "n15075141"], head(IMAGENET), [1, 999]),
        (["n01443537"], head(None, 1000), [1]),
        (["0", "1", "2"], head(None, 3), [0, 1, 2]),
        ([f"{number:02}" for number in range(12)], head(None, 12), list(range(12))),
        (["1", "2", "10"], head(None, 3, "sorted"), [0, 2, 1]),
        (["bee", "ant"], head(None, 2, "data"), [0, 1]),
        (["2", "10"], head(None, 12, "numbers"), [2, 10]),
    ],
)
def test_classes_are_found(names, model, expected):
    assert match_classes(names, model) == expected


@pytest.mark.parametrize(
    ("names", "model", "message"),
    [
        (["cats", "dog"], head(["cat", "dog"]), "Is 'cats' its 'cat'"),
        (["crane"], head(["crane", "crane", "cat"]), r"class 0\) or 'crane' \(class 1"),
        (["0", "1"], head(["1", "2", "3"]), "unknown to the model: '0'"),
        (["0", "3"], head(["a", "b", "c"]), "unknown"),
        (["ant", "bee"], head(["LABEL_0", "LABEL_1"]), "#classes=sorted .* #classes=data"),
        ([*map(str, range(12))], head(None, 12), "#classes=sorted .* #classes=numbers"),
        (["1", "2"], head(None, 3), r"location: #classes=numbers \(.*\), #classes=NAME"),
        (["ant", "bee"], head(None, 3), "3 classes with no names"),
        (["n01443537"], head([f"shop {index}" for index in range(1000)]), "unknown"),
    ],
)
def test_a_doubtful_match_is_refused(names, model, message):
    with pytest.raises(UserError, match=message):
        match_classes(names, model)
