"""COCO, Label Studio, CVAT and workbooks."""

import csv
import io
import json

import openpyxl
import pytest

from tests.data.samples import open_source
from tests.data.test_tables import ANIMALS, SEVERAL, SINGLE, contents, expected, lines, pictures, read, write
from vit_jax.errors import UserError


def coco(labels, rows=range(12), path="p{i}.jpg"):
    images = [{"id": 7 * i, "file_name": path.format(i=i), "coco_url": f"http://x/{i}.jpg"} for i in rows]
    marks = [{"image_id": 7 * i, "category_id": 9 - ANIMALS.index(x)} for i in rows for x in labels[i] * 2]
    groups = {"cat": "mammal", "dog": "mammal", "owl": "bird"}
    categories = [{"id": 9 - n, "name": x, "supercategory": groups[x]} for n, x in enumerate(ANIMALS)]
    return json.dumps({"info": {}, "images": images, "annotations": marks, "categories": categories})


def choices(names, name="animal"):
    return {"from_name": name, "type": "choices", "value": {"choices": names}}


def studio(labels, address="/data/upload/3/0a1b2c3d-p{i}.jpg", more=lambda i: []):
    tasks = [
        {"id": i, "data": {"image": address.format(i=i)}, "annotations": [{"result": [choices(x)]}, *more(i)]}
        for i, x in enumerate(labels)
    ]
    return json.dumps(tasks)


def cvat(mark, subset=lambda i: "default"):
    images = "".join(
        f'<image id="{i}" name="p{i}.jpg" subset="{subset(i)}">{mark(i)}</image>' for i in range(12)
    )
    return f'<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>{images}</annotations>'


@pytest.mark.parametrize("labels", [SINGLE, SEVERAL])
def test_coco(labels, tmp_path):
    assert read(tmp_path, coco(labels), "t.json") == {"train": expected(labels)}


def test_cocos_broad_classes_and_its_faults(tmp_path):
    broad = [["bird" if name == "owl" else "mammal"] for (name,) in SINGLE]
    assert read(tmp_path, coco(SINGLE), "t.json", label_key="supercategory") == {"train": expected(broad)}
    with pytest.raises(UserError, match=r"p0\.jpg has no label"):
        read(tmp_path, coco([[], *SINGLE[1:]]), "t.json")
    captions = {"images": [{"id": i, "file_name": f"p{i}.jpg", "license": i % 3} for i in range(12)]}
    with pytest.raises(UserError, match="has no labels"):
        read(tmp_path, json.dumps(captions), "t.json")
    with pytest.raises(UserError, match="no image has the id 5"):
        read(tmp_path, coco(SINGLE).replace('"image_id": 0', '"image_id": 5'), "t.json")


def test_coco_divides_class_folders_further_and_gives_the_splits(tmp_path):
    paths = [f"all/{'bird' if i % 3 == 2 else 'mammal'}/{i}.jpg" for i in range(12)]
    parts = {"train2018.json": range(9), "val2018.json": range(9, 12)}
    write(tmp_path, dict.fromkeys(paths) | {x: coco(SINGLE, rows, "{i}.jpg") for x, rows in parts.items()})
    train, validation = ({paths[i]: SINGLE[i] for i in rows} for rows in parts.values())
    assert contents(open_source(tmp_path)) == {"train": train, "validation": validation}


@pytest.mark.parametrize("labels", [SINGLE, SEVERAL])
@pytest.mark.parametrize(
    "address",
    ["/data/upload/3/0a1b2c3d-p{i}.jpg", "/data/local-files/?d=my%20set/p{i}.jpg", "s3://b/p{i}.jpg"],
)
def test_label_studio(labels, address, tmp_path):
    cancelled = [{"was_cancelled": True, "result": [choices(["fox"])]}]
    assert read(tmp_path, studio(labels, address, lambda i: cancelled), "t.json") == {
        "train": expected(labels)
    }


def test_annotators_who_disagree_are_not_merged_unless_one_is_the_ground_truth(tmp_path):
    second = {"result": [choices(["dog"])]}
    with pytest.raises(UserError, match=r"p0\.jpg is labelled 'dog' here, but 'cat' above"):
        read(tmp_path, studio(SINGLE, more=lambda i: [second] * (i == 0)), "t.json")
    settled = studio(SINGLE, more=lambda i: [second | {"ground_truth": True}] * (i == 0))
    assert read(tmp_path, settled, "t.json") == {"train": expected([["dog"], *SINGLE[1:]])}


@pytest.mark.parametrize("labels", [SINGLE, SEVERAL])
def test_label_studios_flat_exports(labels, tmp_path):
    rows = [
        {"image": f"/data/upload/1/0a1b2c3d-p{i}.jpg", "id": i, "annotator": 1 + i % 2, "annotation_id": i}
        | {"choice": names[0] if len(names) == 1 else {"choices": names}}
        for i, names in enumerate(labels)
    ]
    assert read(tmp_path, json.dumps(rows), "t.json") == {"train": expected(labels)}
    with pytest.raises(UserError, match="'choice', 'label'"):
        read(tmp_path, json.dumps([row | {"label": row["id"] % 2} for row in rows]), "t.json")
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows({k: json.dumps(x) if isinstance(x, dict) else x for k, x in row.items()} for row in rows)
    assert read(tmp_path, text.getvalue()) == {"train": expected(labels)}


def test_cvat(tmp_path):
    def tagged(i):
        attribute = f'<attribute name="age">{["young", "old"][i % 2]}</attribute>'
        return f'<tag label="{ANIMALS[i % 3]}">{attribute}</tag><box label="collar"/>'

    assert read(tmp_path, cvat(tagged), "t.xml") == {"train": expected(SINGLE)}
    assert read(tmp_path, cvat(tagged), "t.xml", label_key="age") == {
        "train": expected([["young"], ["old"]] * 6)
    }
    boxes = cvat(
        lambda i: "".join(f'<box label="{x}"/>' for x in SEVERAL[i]), lambda i: ["Train", "Test"][i > 8]
    )
    wanted = {"train": expected(SEVERAL, rows=range(9)), "test": expected(SEVERAL, rows=range(9, 12))}
    assert read(tmp_path, boxes, "t.xml") == wanted
    with pytest.raises(UserError, match="is not XML"):
        read(tmp_path, boxes[:-3], "t.xml")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the photos"])
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_with_a_title_and_numbers(tmp_path):
    rows = [["My pets"], [], [None, "id", "label"], *([None, float(i), i % 3] for i in range(12))]
    path = workbook(write(tmp_path, pictures("img/{i}.jpg")) / "t.xlsx", pets=rows)
    wanted = {"train": expected([[str(i % 3)] for i in range(12)], "img/{i}.jpg")}
    assert contents(open_source(path, holdout=0)) == contents(open_source(tmp_path, holdout=0)) == wanted
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        open_source(path)


def test_worksheets_are_splits_or_parts_of_one_table(tmp_path):
    rows = [[f"p{i}.jpg", *SINGLE[i]] for i in range(12)]
    path = workbook(write(tmp_path, pictures("p{i}.jpg")) / "t.xlsx", Train=rows[:9], Test=rows[9:])
    wanted = {"train": expected(SINGLE, rows=range(9)), "test": expected(SINGLE, rows=range(9, 12))}
    assert contents(open_source(path)) == wanted
    whole = open_source(workbook(path, May=rows[:9], June=rows[9:]), holdout=0)
    assert contents(whole) == {"train": expected(SINGLE)}
    with pytest.raises(UserError, match=r"several tables of labels: t\.xlsx \(May\), t\.xlsx \(June\)"):
        open_source(workbook(path, May=[["file", "kind"], *rows], June=[["file", "colour"], *rows]))


def test_json_by_the_images_names(tmp_path):
    assert read(tmp_path, json.dumps(expected(SEVERAL)), "t.json") == {"train": expected(SEVERAL)}


@pytest.mark.parametrize("nested", [lambda x: {"name": x}, lambda x: [{"name": x}], lambda x: [[x]]])
def test_a_nested_value_is_never_a_class(nested, tmp_path):
    def table(title):
        return lines("", lambda i: json.dumps({"file": f"p{i}.jpg", title: nested(ANIMALS[i % 3])}))

    with pytest.raises(UserError, match="holds nested values"):
        read(tmp_path, table("label"), "t.jsonl")
    with pytest.raises(UserError, match="has no labels"):
        read(tmp_path, table("regions"), "t.jsonl")


@pytest.mark.parametrize("noisy", ["cat\0", "\x1b[32mcat\x1b[0m", ["cat\u200b"]])
def test_escaped_noise_makes_no_class(noisy, tmp_path):
    labels = [noisy, *(names if isinstance(noisy, list) else names[0] for names in SINGLE[1:])]
    table = lines("", lambda i: json.dumps({"file": f"p{i}.jpg", "label": labels[i]}))
    assert read(tmp_path, table, "t.jsonl") == {"train": expected(SINGLE)}
