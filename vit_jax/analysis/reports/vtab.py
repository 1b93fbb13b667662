"""The page about a VTAB evaluation: the groups, as in the paper's Figure 2, then their tasks."""

from vit_jax import storage
from vit_jax.analysis.reports.page import Page, Section, Table, cell, share
from vit_jax.analysis.style import COLOURS


def describe(folder: storage.Path) -> Page:
    result = storage.read_object(folder / "vtab.json", tasks=list, groups=dict, mean=int | float)
    tasks, groups = result["tasks"], result["groups"]
    members = {group: [task for task in tasks if task["group"] == group] for group in groups}
    colours = dict(zip(groups, COLOURS, strict=False))
    by_group = [
        [cell(name.title(), colours[name]), cell(len(members[name])), share(groups[name])] for name in groups
    ]
    by_group.append([cell("All tasks"), cell(len(tasks)), share(result["mean"])])
    by_task = [
        Table(
            f"vtab_{group}.csv",
            ("Task", "Test images", "Accuracy"),
            [
                [cell(t["name"], colours[group]), cell(t["count"]), share(t["accuracy"])]
                for t in members[group]
            ],
            group.title(),
        )
        for group in groups
    ]
    headlines = [(name.title(), f"{score:.2%}") for name, score in {"mean": result["mean"], **groups}.items()]
    sections = [
        Section("Groups", tables=[Table("vtab.csv", ("Group", "Tasks", "Mean accuracy"), by_group)]),
        Section("Tasks", tables=by_task),
    ]
    subtitle = (
        "All 19 tasks"
        if len(tasks) == 19
        else f"{len(tasks)} of the 19 tasks, so the mean is not VTAB's score"
    )
    return Page("VTAB", folder.name, subtitle, headlines, sections)
