"""The page about a VTAB evaluation: the groups, as in the paper's Figure 2, then their tasks."""

from vit_jax import storage
from vit_jax.analysis.reports.page import Page, Section, Table, cell, share
from vit_jax.analysis.style import COLOURS


def describe(folder: storage.Path) -> Page:
    result = storage.read_object(folder / "vtab.json", tasks=list, groups=dict, mean=int | float)
    tasks, groups = result["tasks"], result["groups"]
    by_group, by_task = [], []
    for (group, mean), colour in zip(groups.items(), COLOURS, strict=False):
        members = [task for task in tasks if task["group"] == group]
        by_group.append([cell(group.title(), colour), cell(len(members)), share(mean)])
        rows = [
            [cell(task["name"], colour), cell(task["count"]), share(task["accuracy"])] for task in members
        ]
        by_task.append(Table(f"vtab_{group}.csv", ("Task", "Test images", "Accuracy"), rows, group.title()))
    by_group.append([cell("All tasks"), cell(len(tasks)), share(result["mean"])])
    headlines = [(name.title(), f"{score:.2%}") for name, score in {"mean": result["mean"], **groups}.items()]
    sections = [
        Section("Groups", tables=[Table("vtab.csv", ("Group", "Tasks", "Mean accuracy"), by_group)]),
        Section("Tasks", tables=by_task),
    ]
    partial = f"{len(tasks)} of the 19 tasks, so the mean is not VTAB's score"
    return Page("VTAB", folder.name, "All 19 tasks" if len(tasks) == 19 else partial, headlines, sections)
