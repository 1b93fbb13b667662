"""VTAB-1k's 19 tasks and their TFDS splits. The labels that VTAB computes are in `derived`."""

import functools
from typing import NamedTuple

GROUPS = ("natural", "specialized", "structured")
TRAIN_SPLIT = "train[:800]"


class Task(NamedTuple):
    group: str
    dataset: str
    num_classes: int
    validation_split: str  # 200 examples, which the scored run trains on too.
    test_split: str = "test"
    label_key: str = "label"
    # Whether the label survives a random crop, and a flip.
    crop: bool = True
    flip: bool = True


_natural, _specialized, _structured = (functools.partial(Task, group) for group in GROUPS)
_FIRST = "validation[:200]"
_CLEVR = ("train[63000:63200]", "validation")
_DSPRITES = ("train[589824:590024]", "train[663552:]")
_NORB = ("test[:200]", "test[50%:]")

TASKS = {
    "caltech101": _natural("caltech101", 102, "train[2754:2954]"),
    "cifar100": _natural("cifar100", 100, "train[45000:45200]"),
    "dtd": _natural("dtd", 47, _FIRST),
    "flowers102": _natural("oxford_flowers102", 102, _FIRST),
    "pets": _natural("oxford_iiit_pet", 37, "train[2944:3144]"),
    "sun397": _natural("sun397/tfds", 397, _FIRST),
    "svhn": _natural("svhn_cropped", 10, "train[65931:66131]"),
    "camelyon": _specialized("patch_camelyon", 2, _FIRST),
    "eurosat": _specialized("eurosat/rgb", 10, "train[16200:16400]", "train[21600:]"),
    "resisc45": _specialized("resisc45", 45, "train[18900:19100]", "train[25200:]"),
    "retinopathy": _specialized("diabetic_retinopathy_detection/btgraham-300", 5, _FIRST),
    "clevr_count": _structured("clevr", 8, *_CLEVR, "clevr_count", crop=False),
    "clevr_distance": _structured("clevr", 6, *_CLEVR, "clevr_distance", crop=False),
    "dmlab": _structured("dmlab", 6, _FIRST, crop=False),
    "dsprites_location": _structured("dsprites", 16, *_DSPRITES, "dsprites_location", crop=False, flip=False),
    "dsprites_orientation": _structured("dsprites", 16, *_DSPRITES, "dsprites_orientation", flip=False),
    "kitti_distance": _structured("kitti", 4, _FIRST, "test", "kitti_distance", crop=False),
    "smallnorb_azimuth": _structured("smallnorb", 18, *_NORB, "label_azimuth", flip=False),
    "smallnorb_elevation": _structured("smallnorb", 9, *_NORB, "label_elevation"),
}
