"""Reports: what they show, and that names stay text."""

import base64
import csv
import html.parser
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests import runs
from vit_jax import UserError, analysis, cli, storage
from vit_jax.analysis.reports import charts, sweep
from vit_jax.studies import sweep_table

NAMES = ["<script>alert(1)</script>", '"><img src=x onerror=y>', "=SUM(A1)", "$\\frac{$ 猫 {{ 7*7 }}", "007"]


class Parsed(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += [data.strip()] if data.strip() else []

    @property
    def charts(self):
        return [a["alt"] for tag, a in self.tags if tag == "img" and a["src"].startswith("data:image/svg")]

    def csv(self, name):
        address = next(a["href"] for _, a in self.tags if a.get("download") == name)
        return list(csv.reader(io.StringIO(base64.b64decode(address.partition(",")[2]).decode("utf-8-sig"))))

    def check_self_contained_and_inert(self):
        assert "script" not in {tag for tag, _ in self.tags}
        for _, attributes in self.tags:
            assert all(attributes[key].startswith("data:") for key in ("src", "href") if key in attributes)
            assert not any(key.startswith("on") for key in attributes)


@pytest.fixture
def drawn(monkeypatch):
    """The series that reach each chart, by its title."""
    seen = {}
    for name, function in (("curves", charts.curves), ("points", charts.points)):

        def spy(title, series, *arguments, original=function, **options):
            seen[title] = {line.name: (list(line.x), list(line.y)) for line in series if line.x}
            return original(title, series, *arguments, **options)

        monkeypatch.setattr(charts, name, spy)
    return seen


def write_rows(path, rows):
    storage.write_whole(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_run(folder, names):
    scores = {"validation/accuracy": 0.5, "eval/accuracy": 0.4321}
    rows = [{"step": 1, "train/loss": 2.0}, {"step": 2, "train/loss": 1.0, **scores}]
    write_rows(folder / "metrics.jsonl", rows)
    picture = io.BytesIO()
    Image.new("RGB", (4, 4)).save(picture, "JPEG")
    mistake = {"name": names[1], "label": names[0], "predicted": names[1], "probability": 0.9}
    details = {
        "eval/per_class": [
            {"label": n, "count": 4, "accuracy": 1.0 if i else 0.25} for i, n in enumerate(names)
        ],
        "eval/confusion": [[0, 0, 1], [0, 1, 3], *([i, i, 4] for i in range(1, len(names)))],
        "eval/mistakes": [
            {**mistake, "thumbnail": base64.b64encode(picture.getvalue()).decode()},
            {**mistake, "name": "not-utf8-\udcff.jpg"},
        ],
    }
    storage.write_json(folder / "evaluation.json", details)
    storage.write_json(folder / "summary.json", rows[-1])
    storage.write_json(folder / "config.json", {"seed": 31, "data": {"source": names[0]}})


def test_a_run_with_awkward_names(tmp_path, drawn):
    write_run(tmp_path, NAMES)
    page = Parsed(analysis.write_report(tmp_path))
    page.check_self_contained_and_inert()
    assert {*NAMES, "43.21%", "31"} <= set(page.text)
    assert drawn["Loss"] == {"Training": ([1, 2], [2.0, 1.0])}
    assert drawn["Accuracy"] == {"Validation": ([2], [0.5]), "Test": ([2], [0.4321])}
    first_row = page.text.index(NAMES[-1]) + 1  # After the matrix's heading.
    assert page.text[first_row : first_row + 5] == [NAMES[0], "1", "3", NAMES[1], "4"]
    assert [row[0] for row in page.csv("classes.csv")[1:]] == [*NAMES[:2], "'=SUM(A1)", NAMES[3], "'007"]
    assert [a["alt"] for _, a in page.tags if a.get("src", "").startswith("data:image/jpeg")] == [NAMES[1]]


def test_a_thousand_classes_make_a_small_page(tmp_path):
    write_run(tmp_path, [f"class {index}" for index in range(1000)])
    path = analysis.write_report(tmp_path, tmp_path / "elsewhere/page.html")
    assert "Confusion matrix" in Parsed(path).charts and len(path.read_bytes()) < 600_000
    assert Parsed(path).csv("confusions.csv")[1:] == [["class 0", "class 1", "3"]]


def test_validation_scores_are_not_passed_off_as_test_scores(tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "validation/accuracy": 0.5, "eval/accuracy": 0.5}])
    text = Parsed(analysis.write_report(tmp_path)).text
    assert "Validation accuracy" in text and not any("Test" in words for words in text)


def test_a_self_supervised_run_that_is_still_going(tmp_path, drawn):
    rows = [
        {"step": s, "train/loss": float("nan"), "monitor/knn": s / 10, "speed/input_wait": 0} for s in (1, 2)
    ]
    write_rows(tmp_path / "metrics.jsonl", rows)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 3, "monitor/k')
    write_rows(
        tmp_path / "gradients.jsonl",
        [{"step": 1, "gradient_max/first_layer": 0, "gradient_max/last_layer": 2}],
    )
    page = Parsed(analysis.write_report(tmp_path))
    assert page.charts == ["kNN monitor", "Largest gradient", "Input wait"] and "not finished" in page.text
    assert drawn["kNN monitor"] == {"": ([1, 2], [0.1, 0.2])}


def test_thinning_keeps_a_spike_of_one_step():
    y = np.ones(300_000)
    y[[12_345, 200_001]] = 50, 0.1
    kept = dict(zip(*charts.thinned(np.arange(len(y)), y), strict=True))
    assert len(kept) <= 1200 and (kept[12_345], kept[200_001]) == (50, 0.1)


def write_sweep(folder):
    trials = []
    for cost, model in enumerate(("B/16", "R50x1", "R50+B/16"), 1):
        for size, note, score in ((100, NAMES[0], 0.3), (100, NAMES[2], 0.2), (1000, NAMES[0], 0.6)):
            # The settings that lose on validation data win on test data, and must not be chosen for it.
            scores = {
                "validation/accuracy": score + cost / 100,
                "eval/accuracy": 0.9 if score == 0.2 else score,
            }
            name = f"t{len(trials)}"
            write_rows(folder / name / "metrics.jsonl", [{"step": 5, "train/loss": 1.0, **scores}])
            summary = {**scores, "model": model, "exaflops": cost * size, "train_examples": size}
            settings = {"model.name": model, "data.fraction": size / 1000, "about.summary": note}
            trials.append(
                dict(id=name, settings=settings, seed=0, status="finished", workdir=name, summary=summary)
            )
    for status in ("diverged", "pending"):
        trials.append(
            dict(id=status, settings={"epochs": status}, seed=0, status=status, workdir=status, summary=None)
        )
    sweep_table.write(folder, "validation/accuracy", trials)


def test_a_sweep(tmp_path, drawn):
    write_sweep(tmp_path)
    page = Parsed(analysis.write_report(tmp_path))
    page.check_self_contained_and_inert()
    table = page.csv("ranking.csv")
    assert table[1][:3] == ["1", "R50+B/16", "1.0"] and table[9][3] == "'=SUM(A1)" and NAMES[0] in page.text
    assert [row[-2] for row in table[-2:]] == ["pending: 1", "diverged: 1"]
    assert drawn["Validation accuracy against data size"]["R50x1"] == (
        [100, 1000],
        pytest.approx([0.32, 0.62]),
    )
    assert not any("Test" in title for title in page.charts)
    compute = drawn["Validation accuracy against compute"]
    assert set(compute) == {"Transformer", "ResNet", "Hybrid"} and compute["Hybrid"] == (
        [300, 3000],
        pytest.approx([0.33, 0.63]),
    )
    assert len(drawn["train/loss"]) == 9 and "validation/accuracy" in page.charts


def test_every_models_family_is_told_from_its_name():
    from vit_jax.models.spec import MODEL_NAMES, model_spec

    families = {"vit": "Transformer", "bit": "ResNet", "resnet": "ResNet"}
    for name in MODEL_NAMES:
        spec = model_spec(name)
        assert sweep.family(name) == ("Hybrid" if spec.hybrid else families.get(spec.family, "Axial"))


@pytest.mark.parametrize("weights", ["runs/my_vit", "hf:microsoft/resnet-50", "bits.npz", "mine:Net"])
def test_the_location_of_weights_is_not_taken_for_a_family(weights):
    assert sweep.family(weights) == "Other"
    assert {sweep.family(name) for name in ("ViT-B_16", "DINOv2-reg-S/14")} == {"Transformer"}


def write_vtab(folder):
    scores = [("dtd", "natural", 0.5), ("svhn", "natural", 0.75), ("dmlab", "structured", 0.25)]
    tasks = [{"name": name, "group": group, "accuracy": score, "count": 8} for name, group, score in scores]
    result = {"tasks": tasks, "groups": {"natural": 0.625, "structured": 0.25}, "mean": 0.5}
    storage.write_json(folder / "vtab.json", result)


def test_vtab_shows_by_group_and_needs_no_jax(tmp_path):
    write_vtab(tmp_path)
    code = "import sys, vit_jax.cli as c; assert not c.main(sys.argv[1:]) and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "report", tmp_path], check=True)
    page = Parsed(tmp_path / "report.html")
    assert page.csv("vtab.csv")[1:] == [
        ["Natural", "2", "0.625"],
        ["Structured", "1", "0.25"],
        ["All tasks", "3", "0.5"],
    ]
    assert [row[0] for row in page.csv("vtab_natural.csv")[1:]] == ["dtd", "svhn"]


def test_the_command_on_a_real_run(tmp_path, capsys):
    summary = vit_jax.train(runs.tiny(), tmp_path)
    assert cli.main(["report", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"path": str(tmp_path / "report.html")}
    page = Parsed(tmp_path / "report.html")
    assert {"Loss", "Accuracy", "Learning rate", "Throughput", "Input wait"} <= set(page.charts)
    assert {f"{summary['eval/accuracy']:.2%}", "Confusion matrix", "Worst mistakes", "digits"} <= set(
        page.text
    )
    header, *classes = page.csv("classes.csv")
    assert sum(int(row[1]) for row in classes) == summary["eval/count"]
    assert header[2:] == ["Recall", "Precision", "F1"] and {"Balanced accuracy", "Macro F1"} <= set(
        page.charts
    )
    assert np.mean([float(row[4]) for row in classes]) == pytest.approx(summary["eval/macro_f1"])
    assert page.text[page.text.index("Test macro F1") + 1] == f"{summary['eval/macro_f1']:.2%}"


def write_two_runs(folder):
    """The first is as earlier releases wrote it. The second never predicts its rare class."""
    old, new = folder / "a/run", folder / "=b/run"
    write_run(old, NAMES[:2])
    row = {"step": 2, "validation/accuracy": 0.5, "eval/accuracy": 0.625, "eval/count": 8}
    storage.write_json(old / "summary.json", row)
    row = {"step": 3, "train/loss": 0.5, "validation/accuracy": 0.7, "validation/macro_f1": 0.4}
    row |= {"eval/accuracy": 0.9, "eval/balanced_accuracy": 0.5, "eval/macro_f1": 0.47, "eval/count": 10}
    write_rows(new / "metrics.jsonl", [row])
    storage.write_json(new / "summary.json", row)
    storage.write_json(new / "config.json", {"seed": 32, "data": {"source": NAMES[0]}})
    per_class = [
        {"label": NAMES[1], "count": 1, "accuracy": 0},
        {"label": NAMES[0], "count": 9, "accuracy": 1},
    ]
    details = {"eval/per_class": per_class, "eval/confusion": [[0, 1, 1], [1, 1, 9]]}
    storage.write_json(new / "evaluation.json", details)
    return old, new


def test_runs_are_compared(tmp_path, drawn, capsys):
    old, new = write_two_runs(tmp_path)
    assert cli.main(["report", str(old), str(new), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"path": str(old / "comparison.html")}
    page = Parsed(old / "comparison.html")
    page.check_self_contained_and_inert()
    scores = {row[0]: row[1:] for row in page.csv("scores.csv")}
    assert scores[""] == ["a/run", "'=b/run"] and scores["Validation accuracy"] == ["0.5", "0.7"]
    assert scores["Test balanced accuracy"] == ["0.625", "0.5"] and scores["Test macro F1"] == ["", "0.47"]
    assert page.csv("classes.csv")[1:] == [[NAMES[1], "1.0", "0"], [NAMES[0], "0.25", "1"]]
    assert page.csv("settings.csv")[1:] == [["seed", "31", "32"]]
    assert drawn["Validation accuracy"] == {"a/run": ([2], [0.5]), "=b/run": ([3], [0.7])}
    assert not any("Test" in title for title in page.charts)
    assert f"=b/run: Never predicted: {NAMES[1]!r}." in page.text
    assert any("may not be comparable" in words for words in page.text)
    assert f"Never predicted: {NAMES[1]!r}." in Parsed(analysis.write_report(new)).text


def test_only_runs_are_compared_but_they_need_not_have_finished(tmp_path):
    write_run(tmp_path / "run", NAMES)
    write_rows(tmp_path / "begun/metrics.jsonl", [])
    page = Parsed(analysis.write_report([tmp_path / "run", tmp_path / "begun"], tmp_path))
    assert page.csv("scores.csv")[1] == ["State", "finished", "nothing logged yet"]
    assert analysis.write_report([tmp_path / "run"] * 2).name == "report.html"
    write_sweep(tmp_path / "sweep")
    for other, words in (("sweep", "Only single runs"), ("missing", "does not exist")):
        with pytest.raises(UserError, match=words):
            analysis.write_report([tmp_path / "run", tmp_path / other])


def test_mistakes_are_explained(tmp_path):
    write_vtab(tmp_path / "inner")
    for folder, out, words in [
        (tmp_path / "missing", None, "does not exist"),
        (tmp_path / "inner/vtab.json", None, "is a file"),
        (tmp_path, None, "such as .*inner"),
        (tmp_path / "inner", tmp_path / "inner/vtab.json", "must end in .html"),
        (tmp_path / "inner", tmp_path / "inner/vtab.json/page.html", "Cannot write"),
    ]:
        with pytest.raises(UserError, match=words):
            analysis.write_report(folder, out)
    storage.write_json(tmp_path / "inner/vtab.json", {"from": "another program"})
    with pytest.raises(UserError, match="not written by vit-jax"):
        analysis.write_report(tmp_path / "inner")
