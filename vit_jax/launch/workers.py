"""Talks to worker.sh on a slice's workers.

The shell lines here hold only numbers and the names of cloud resources, quoted. The rest of the user's text
travels in the bundle's files, so no remote shell ever parses it unquoted.
"""

import base64
import dataclasses
import re
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from vit_jax.launch import gcloud
from vit_jax.launch.gcloud import CloudError, Command
from vit_jax.launch.planes import Plane, Worker

LOG_CHUNK_BYTES = 1_000_000  # As in worker.sh.
_AT_ONCE = 16  # gcloud processes, of about 100 MB each.
_REPORT = re.compile(r"^@report (\d+) (\S+) +(\d+) (running|vanished|\d+) (\d+)\r?$", re.MULTILINE)
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Report:
    index: int  # The worker's place in our own list, which says nothing of JAX's numbers for its process.
    task: str
    log_bytes: int
    status: str  # "running", an exit status, or "vanished" if it ended without one, as in a reboot.
    step: int

    @property
    def name(self) -> str:
        return f"{self.task}/{self.index}"

    @property
    def running(self) -> bool:
        return self.status == "running"

    @property
    def failed(self) -> bool:
        return self.status not in ("running", "0")


def parse_reports(text: str) -> list[Report]:
    found = {int(i): Report(int(i), t, int(b), s, int(n)) for i, t, b, s, n in _REPORT.findall(text)}
    return [found[index] for index in sorted(found)]


class Witness(Protocol):
    """Tells what a run wrote: the workers themselves, or the notes that they left."""

    def read_log(self, index: int, offset: int) -> bytes: ...

    def read_output(self) -> bytes: ...


@dataclasses.dataclass
class Workers:
    plane: Plane
    workers: Sequence[Worker]
    folder: str  # In the home directory, and named for the bundle.
    terms: Sequence[str] = ()  # Given to guard.sh with each report. Onlookers have none.
    guard_trouble: str = ""  # From the last report: why the slice may be unable to delete itself.

    def ship_commands(self, index: int, archive: str) -> list[Command]:
        worker, folder = self.workers[index], self.folder
        # The index comes last: a worker that has one has the whole bundle.
        unpack = f"mkdir -p {folder} && tar -xzf {folder}.tgz -C {folder} && echo {index} > {folder}/index"
        return [
            self.plane.copy_command(worker, archive, f"{folder}.tgz"),
            self.plane.shell_command(worker, unpack),
        ]

    def report_commands(self) -> list[Command]:
        renew = f"{self._script('renew', *self.terms, script='guard.sh')}; " if self.terms else ""
        line = f"if [ -s {self.folder}/index ]; then {renew}{self._script('report')}; else echo @bare; fi"
        return self.plane.broadcast_commands(self.workers, line)

    def start_commands(self, task: str, arguments: Sequence[str] = ()) -> list[Command]:
        return self.plane.broadcast_commands(self.workers, self._script("start", task, *arguments))

    def signal_commands(self, name: str) -> list[Command]:
        return self.plane.broadcast_commands(self.workers, self._script("signal", name))

    def log_command(self, index: int, offset: int) -> Command:
        return self.plane.shell_command(self.workers[index], self._script("read_log", str(offset)))

    def output_commands(self) -> list[Command]:
        return self.plane.broadcast_commands(self.workers, self._script("read_output"))

    def greet_command(self) -> Command:
        return self.plane.shell_command(self.workers[0], "true")

    def greet(self) -> None:
        """gcloud makes and registers an SSH key on first use, which must not happen many times at once."""
        self.plane.gcloud.run(self.greet_command())

    def ship(self, indices: Sequence[int], archive: str) -> None:
        run = self.plane.gcloud.run
        _for_each(lambda index: [run(command) for command in self.ship_commands(index, archive)], indices)

    def reports(self) -> list[Report]:
        """One from each worker that has the bundle. Raises unless every worker answers."""
        answers = _for_each(
            lambda c: self.plane.gcloud.execute(c, gcloud.SHORT_SECONDS), self.report_commands()
        )
        text = "\n".join(out for _, out, _ in answers)
        found = parse_reports(text)
        self.guard_trouble = next(iter(re.findall(r"^@guard (.*)", text, re.MULTILINE)), "")
        silent = len(self.workers) - len(found) - text.split().count("@bare")
        if silent > 0:
            why = next((gcloud.reason(err) for status, _, err in answers if status), "")
            raise CloudError(f"{silent} of {len(self.workers)} workers did not answer. {why}".strip())
        return found

    def start(self, task: str, arguments: Sequence[str] = ()) -> None:
        _for_each(self.plane.gcloud.run, self.start_commands(task, arguments))

    def signal(self, name: str) -> None:
        _for_each(self.plane.gcloud.run, self.signal_commands(name))

    def read_log(self, index: int, offset: int) -> bytes:
        match = re.search(
            r"^@log (\S*)", self.plane.gcloud.run(self.log_command(index, offset)), re.MULTILINE
        )
        if not match:
            raise CloudError(f"Worker {index} did not send its log.")
        return base64.b64decode(match[1])

    def read_output(self) -> bytes:
        """Only JAX's first process prints any, and it may be on any worker."""
        text = "\n".join(_for_each(self.plane.gcloud.run, self.output_commands()))
        return b"".join(map(base64.b64decode, re.findall(r"^@output (\S*)", text, re.MULTILINE)))

    def _script(self, *words: str, script: str = "worker.sh") -> str:
        return shlex.join(["bash", f"{self.folder}/{script}", *words])


def _for_each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, items))
