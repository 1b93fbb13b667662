"""What a check found, and how that is printed."""

import dataclasses
from collections.abc import Sequence
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "problem"]  # A note is worth knowing; a problem would stop a run.
    topic: str
    message: str
    cure: str = ""


def describe(findings: Sequence[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:<8}{finding.topic:<10}{finding.message}")
        if finding.cure:
            lines.append(f"{'':<18}{finding.cure}")
    problems = sum(finding.level == "problem" for finding in findings)
    return "\n".join([*lines, "", f"{problems} problem(s) found." if problems else "No problems found."])
