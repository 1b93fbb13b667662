"""Runs gcloud, and reads its failures."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

from vit_jax.errors import UserError

Command = list[str]  # gcloud's arguments.
SHORT_SECONDS = 600.0
LONG_SECONDS = 3600.0  # Creating or deleting a large slice.


class Cancelled(Exception):
    """The supervisor is exiting."""


class CloudError(Exception):
    """gcloud failed, or reported that Google could not do as asked.

    Messages quote the names of resources, which users choose. So a pattern has a space in it or is in
    capitals (`(?-i:...)`), neither of which a name can have.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)

        def says(*patterns: str) -> bool:
            return re.search("|".join(patterns), message, re.IGNORECASE) is not None

        self.not_found = says(r"NOT_FOUND|was not found|matched no objects")
        self.already_exists = says(r"ALREADY_EXISTS|already exists")
        self.forbidden = says(r"PERMISSIONS?_|(?<![\w/-])permissions?(?![\w-])")
        # Worth waiting for. Exhausted quota has the same status code, but does not pass by itself.
        self.no_capacity = says(
            r"no more capacity|insufficient (reserved )?capacity",  # "reserved" is said of spot slices too.
            r"POOL_EXHAUSTED|not have enough resources|(?-i:STOCKOUT)|(?<![\w/-])stockout(?![\w-])",
            r"in state PREEMPTED",  # Taken away while it was being made.
        )
        # The resource is changing state, and takes no orders until it has done so.
        self.busy = says(r"not supported (when state is|while in state)|is not ready|RESOURCE_NOT_READY")
        # Google answered, with a fault of its own or a limit on requests per minute, or is slow.
        self.service_fault = says(
            r"may still be underway",  # gcloud stops waiting for any operation after 30 minutes.
            r"(?-i:\b(INTERNAL|INTERNAL_ERROR|UNAVAILABLE|SERVICE_UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED)\b)",
            r"""\bcode['"]?:? (4|10|13|14)\b""",  # The same statuses, as a failed operation numbers them.
            r"""(HTTPError |\b(code|status)['"]?[:=] ?['"]?)50[0234]\b""",
            r"internal (server )?error|backend error|bad gateway|(service|currently|temporarily) unavailable",
            r"per minute|per \d+ seconds|(?-i:PerMinute)|rate limit|rate exceeded|RATE_(LIMIT_)?EXCEEDED",
            r"too many requests",
        )
        # A fault of the network or the service, rather than of the request.
        self.passing = self.service_fault or says(
            r"(?-i:Connection[A-Z]|SSLError|TransportError)|connection (reset|refused|aborted)|timed out"
        )
        self.no_quota = says(r"QUOTA_EXCEEDED|(?<![\w/-])quota ") and not self.passing


class Gcloud:
    def __init__(self) -> None:
        self.cancelled = threading.Event()

    def execute(self, command: Sequence[str], timeout: float) -> tuple[int, str, str]:
        """Exit status, stdout and stderr."""
        program = shutil.which("gcloud")
        if not program:
            raise UserError(
                "gcloud is not on PATH. Install the Google Cloud CLI and run `gcloud auth login`, or "
                "add --dry-run to see the commands."
            )
        deadline = time.monotonic() + timeout
        # A session of its own lets us end gcloud together with the ssh processes that it starts.
        with subprocess.Popen(
            [program, *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                while time.monotonic() < deadline:
                    if self.cancelled.is_set():
                        raise Cancelled
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        out, err = process.communicate(timeout=0.5)
                        return process.returncode, out, err
                return 124, "", f"gcloud timed out after {timeout:.0f} s."
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

    def run(self, command: Command, timeout: float = SHORT_SECONDS) -> str:
        status, out, err = self.execute(command, timeout)
        if status:
            raise CloudError(reason(err) or f"gcloud exited with status {status}.")
        return out

    def look_up(self, command: Command) -> Any:
        """The JSON that a command prints, or None if Google says that there is no such thing."""
        try:
            return json.loads(self.run(command))
        except CloudError as error:
            if error.not_found:
                return None
            raise
        except json.JSONDecodeError as error:
            raise CloudError(f"gcloud did not print JSON: {error}.") from None

    def default_project(self) -> str:
        try:
            project = self.run(["config", "get", "project"]).strip()
        except CloudError as error:
            raise UserError(f"gcloud does not work: {error}") from None
        if not project:
            raise UserError("No project is set. Give --project, or run `gcloud config set project PROJECT`.")
        return project


def reason(stderr: str) -> str:
    """gcloud's last lines, without progress dots, or the tracebacks of its threads when ssh fails."""
    text = re.sub(r"(?s)Exception in thread .*", "", stderr)
    return "\n".join(list(dict.fromkeys(line for line in text.splitlines() if line.strip(". ")))[-20:])
