"""Data sets that are Python objects."""

import threading

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import encoded, evaluate, open_source, photo, take_batches, write_photos
from vit_jax import UserError, data
from vit_jax.data import Augmentation, order
from vit_jax.data.pipeline import train_input

PIXELS = np.stack([photo(seed, 16, 16) for seed in range(20)])
LABELS = np.arange(20) % 3
PAIRS = list(zip(PIXELS, LABELS, strict=True))
SMALL = data.Preprocessing((16, 16))


def opened(given, need_labels=True, **keys):
    spec = data.SourceSpec(**{"holdout": 0, **keys})
    splits = given if isinstance(given, dict) else {"train": given}
    return data.open_source(spec, data=splits, need_labels=need_labels)


def with_labels(labels, **keys):
    return opened([(PIXELS[0], label) for label in labels], **keys)


class Large:
    def __init__(self, count=1_000_000, **attributes):
        self.count, self.reads, self.threads = count, 0, set()
        vars(self).update(attributes)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert type(index) is int
        self.reads += 1
        self.threads.add(threading.get_ident())
        return PIXELS[index % 20], index % 3


@pytest.mark.parametrize("crop", ["pad", "inception"])
def test_batches_and_holdout_are_those_of_the_same_arrays_in_a_file(crop, tmp_path, monkeypatch):
    if crop == "pad":
        monkeypatch.setattr(train_input, "tf", None)  # Arrays need no TensorFlow.
    np.savez(tmp_path / "set.npz", x_train=PIXELS, y_train=LABELS)
    ours, theirs = opened(PAIRS, holdout=0.2).splits, open_source(tmp_path / "set.npz", holdout=0.2).splits
    np.testing.assert_equal(evaluate(ours["validation"], SMALL), evaluate(theirs["validation"], SMALL))
    options = dict(views=[Augmentation(crop)], start_step=1, host=1, num_hosts=2)
    np.testing.assert_equal(*(take_batches(each["train"], 3, **options) for each in (ours, theirs)))


def test_paths_bytes_and_pictures_of_any_size_give_a_folders_batches(tmp_path):
    paths = [tmp_path / f"{index // 4}/{index}.png" for index in range(8)]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        photo(index, 20 + index, 30).save(path)
    forms = [str, lambda p: p, lambda p: p.read_bytes(), lambda p: Image.open(p).copy()] * 2
    items = [
        {"image": form(path), "label": path.parent.name} for form, path in zip(forms, paths, strict=True)
    ]
    ours, theirs = opened(items).splits["train"], open_source(tmp_path, holdout=0).splits["train"]
    np.testing.assert_equal(*(take_batches(each, 2, [Augmentation("inception")]) for each in (ours, theirs)))
    np.testing.assert_equal(evaluate(ours, SMALL), evaluate(theirs, SMALL))


def test_one_image_of_another_size_is_resized():
    items = [(PIXELS[0], index % 2) for index in range(200)]
    unseen = int(order.permute([199], 200, keys=0)[0])
    items[unseen] = np.full((5, 9), 7, np.uint8), 1
    split = opened(items).splits["train"]
    assert split.store.shape == (16, 16, 3)
    (batch,) = take_batches(split, 1, batch_size=200)
    assert (batch["views"][0][batch["index"] == unseen] == 7).all()


@pytest.mark.parametrize(
    ("form", "keys"),
    [
        (lambda x: x.transpose(2, 0, 1), {}),
        (lambda x: x / 255, {}),
        (lambda x: x * 1.0, {}),
        (lambda x: x.astype(np.int64), {}),
        (lambda x: x.astype(np.uint16) * 4, {"pixel_range": (0, 1020)}),
        (lambda x: {"bytes": encoded(Image.fromarray(x), "PNG"), "path": "gone.png"}, {}),
    ],
)
def test_other_forms_give_the_same_pixels(form, keys):
    split = opened([(form(image), label) for image, label in PAIRS], **keys).splits["train"]
    np.testing.assert_array_equal(evaluate(split, SMALL)["image"], PIXELS)


@pytest.mark.parametrize(
    ("labels", "names", "numbers"),
    [
        ([2, np.uint8(0), np.array([1]), 1.0], "012", [2, 0, 1, 1]),
        (["b", np.str_("a")], "ab", [1, 0]),
        (["10", "9"], ["9", "10"], [1, 0]),
        ([[0, 2], [1], []], "012", [[0, 2], [1, -1], [-1, -1]]),
        ([("b", "a"), ["b"]], "ab", [[1, 0], [1, -1]]),
        (np.array([[1, 0, 1], [0, 1, 0]], np.float32), "012", [[0, 2], [1, -1]]),
        (np.eye(3)[[1, 0]], "012", [1, 0]),
    ],
)
def test_labels(labels, names, numbers):
    source = with_labels(labels)
    assert source.class_names == tuple(names) and source.multi_label == (np.ndim(numbers) == 2)
    assert evaluate(source.splits["train"], SMALL)["label"].tolist() == numbers


def test_labels_may_be_missing_where_they_are_not_needed():
    for given in (PIXELS, [{"image": image} for image in PIXELS], [(image, 0.5) for image in PIXELS]):
        source = opened(given, need_labels=False)
        assert not source.labelled and (take_batches(source.splits["train"], 1)[0]["label"] == -1).all()
    assert list(opened({"train": PAIRS, "test": [(PIXELS[0], -1)]}).splits) == ["train"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([(PIXELS[0] / 127.5 - 1, 0)], "An image of the train split runs from -.*normalised"),
        ([(np.zeros((5, 16, 16), np.uint8), 0)], "channels first"),
        ([(0, PIXELS[0])], "has an image of type int"),
        ([(*PAIRS[0], "path")], "has 3 parts"),
        ([{"picture": PIXELS[0]}], "has the keys 'picture'"),
        ([("absent.png", 0)], r"train\[0\], absent.png, does not exist"),
        ([(b"text", 0)], r"train\[0\] is not an image"),
        ([(PIXELS[0], 0.5)], "has the label 0.5"),
        ([PAIRS[0], (PIXELS[0], None)], r"train\[1\] has no label"),
        ([PAIRS[0], (PIXELS[0], "cat")], "names and others are numbers"),
        (PIXELS, "has no labels"),
        ((PIXELS, LABELS), r"zip\(images, labels\)"),
        (iter(PAIRS), "make it a list"),
        ("photos/", "name it in data.source"),
        ([], "is empty"),
        (Large(2**63 - 1), "seems endless"),
        ({"trian": PAIRS}, "Did you mean 'train'"),
        (Large(classes=["a", "b"]), "not among the data set's 2 classes"),
    ],
)
def test_what_cannot_be_understood_is_named(given, message):
    with pytest.raises(UserError, match=message):
        opened(given)


@pytest.mark.parametrize(
    ("attributes", "keys"),
    [
        ({"classes": "abc"}, {}),
        ({}, {"num_classes": 3}),
        ({"count": 100_001, "targets": np.arange(100_001) % 3}, {}),
        ({"count": 100_001, "classes": "abc"}, {}),
    ],
)
def test_a_large_data_set_is_read_lazily_and_by_one_thread(attributes, keys):
    given = Large(**attributes)
    source = opened(given, holdout=0.001, **keys)
    assert source.content is None and "only 66 of its images" in source.notes[-1]
    assert source.fingerprint and source.num_classes == 3 and given.reads <= 132
    split = source.splits["train"]
    (batch,) = take_batches(split, 1, [Augmentation("inception")])
    np.testing.assert_array_equal(batch["label"], np.asarray(split.ids)[batch["index"]] % 3)
    evaluate(source.splits["validation"].select(range(3)), SMALL)
    assert len(given.threads) == 1


def test_offered_labels_that_the_items_contradict_are_not_used():
    split = opened(Large(100, targets=[0] * 100)).splits["train"]
    np.testing.assert_array_equal(split.labels(), np.arange(100) % 3)


def test_the_fingerprint_follows_the_examples_and_not_their_container():
    pairs = [Large()[index] for index in range(30)]
    assert opened(Large(30)).fingerprint == opened(pairs).fingerprint
    changed = [pairs[:-1], pairs[::-1], [(PIXELS[5], 0), *pairs[1:]], [(PIXELS[0], 1), *pairs[1:]], pairs]
    assert len({opened(each).fingerprint for each in changed}) == len(changed)


def test_one_object_as_two_splits_is_refused():
    with pytest.raises(UserError, match="no fair test"):
        opened({"train": PAIRS, "val": PAIRS})


def test_pytorch_data_sets(tmp_path):
    torch = pytest.importorskip("torch")
    from torchvision import datasets, transforms

    write_photos(tmp_path, [f"train/{'abc'[i % 3]}/{i}.png" for i in range(9)] + ["test/c/9.png"])
    expected = evaluate(open_source(tmp_path).splits["train"], SMALL)
    for transform in (None, transforms.ToTensor(), transforms.PILToTensor()):
        source = opened(
            {name: datasets.ImageFolder(tmp_path / name, transform) for name in ("train", "test")}
        )
        np.testing.assert_equal(evaluate(source.splits["train"], SMALL), expected)
        assert source.class_names == ("a", "b", "c") and source.splits["test"].labels().tolist() == [2]
    part = opened(torch.utils.data.Subset(datasets.ImageFolder(tmp_path / "train"), [8, 0]))
    assert part.class_names == ("a", "b", "c") and part.splits["train"].labels().tolist() == [2, 0]
    merged = opened(datasets.ImageFolder(tmp_path / "train", target_transform=lambda label: label // 2))
    assert merged.class_names == ("0", "1")

    tensors = torch.utils.data.TensorDataset(torch.from_numpy(PIXELS), torch.from_numpy(LABELS))
    assert opened(tensors).fingerprint == opened(PAIRS).fingerprint
    with pytest.raises(UserError, match=r"Give its \.dataset"):
        opened(torch.utils.data.DataLoader(tensors))
    normalised = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    with pytest.raises(UserError, match=r"preprocess\.mean"):
        opened(datasets.ImageFolder(tmp_path / "train", normalised))
    random = datasets.ImageFolder(tmp_path / "train", transforms.RandomCrop(8))
    assert "random transforms" in opened(random).notes[-1] and opened(random).content is None
    assert opened(random).fingerprint == opened(random).fingerprint
