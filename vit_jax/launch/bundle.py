"""The files that every worker gets: the running copy of vit_jax, the user's files, and scripts."""

import collections
import contextlib
import dataclasses
import gzip
import hashlib
import importlib.metadata
import io
import os
import re
import shlex
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.launch import own_code, record
from vit_jax.launch.request import Job

HERE = Path(__file__).parent
MOST_BYTES = 500 * 2**20
CACHE_FOLDER = "compilation-cache"  # In the workdir, as is NOTES_FOLDER.
NOTES_FOLDER = "launch"
_FIXED_FILES = ("setup.sh", "worker.sh", "guard.sh", "constraints.txt")
_LEFT_OUT = {"__pycache__", "node_modules"}
_MARKS = ("pyvenv.cfg", "notes-folder")  # Of a virtual environment, and of a bundle that --emit wrote.
# A key in PEM's form, also inside a service account's JSON; or the login that gcloud stores.
_CREDENTIAL = re.compile(rb'PRIVATE KEY-----(?:\\n|\s)+[\w+/:, -]{20}|"refresh_token": *"[^"]{20}')
_MOST_LISTED = 20  # Files of one kind in one folder.
_PREAMBLE = """\
#!/usr/bin/env bash
set -eu
cd "$(dirname "$0")"
if [ -f env.sh ]; then . ./env.sh; fi
export PATH="$PWD/venv/bin:$PATH" PYTHONPATH="$PWD/code" PYTHONUNBUFFERED=1
cd code
"""
_CACHE = """\
if [ -z "${{JAX_COMPILATION_CACHE_DIR+set}}" ]; then export JAX_COMPILATION_CACHE_DIR={folder}; fi
"""


@dataclasses.dataclass(frozen=True)
class Bundle:
    files: dict[str, bytes]
    executable: frozenset[str] = frozenset()
    sources: tuple[Path, ...] = ()  # The files on this machine that it was made from.
    own: tuple[str, ...] = ()  # The user's files, by their paths in code/.

    def listing(self) -> list[str]:
        """The user's files. Data is counted, so that an odd file stands out."""
        kinds = collections.defaultdict(list)
        for name in self.own:
            kinds[Path(name).with_name(f"*{Path(name).suffix}")].append(name)
        lines = []
        for kind, names in kinds.items():
            is_data = len(names) > _MOST_LISTED and kind.suffix != ".py"
            lines += [f"{kind} ({len(names):,} files)"] if is_data else names
        return ["The workers get these files of yours:", *(f"  {line}" for line in lines)] if lines else []

    @property
    def digest(self) -> str:
        hashed = hashlib.sha256()
        for name, content in sorted(self.files.items()):
            hashed.update(b"%b\0%d\0%b" % (os.fsencode(name), len(content), content))
        return hashed.hexdigest()[:10]

    def mode(self, name: str) -> int:
        return 0o600 if name == "env.sh" else 0o755 if name in self.executable else 0o644

    def archive(self) -> bytes:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as tar:
            for name, content in sorted(self.files.items()):
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(content), self.mode(name)
                entry.mtime = 86400  # tar warns about a time of 0.
                tar.addfile(entry, io.BytesIO(content))
        return gzip.compress(packed.getvalue(), compresslevel=6, mtime=0)


def build(job: Job, modules: Iterable[str] = ()) -> Bundle:
    """Takes the package from wherever it was imported: a checkout, edits and all, or a wheel.

    `modules` are those of the user's components, already imported.
    """
    package, wanted = own_code.package_files(), [*requirements(), *job.pip]
    config, configs = _place_config(job.config)
    configs |= _place_config(job.overrides.get("sweep.base", ""))[1]
    own = included(job) | _expand(own_code.files([*modules, *job.imports], configs, package, wanted))
    sources = own | _expand(package)
    size = sum(path.stat().st_size for path in sources.values())
    if size > MOST_BYTES:
        raise UserError(
            f"--include adds up to {size / 2**20:,.0f} MB for every worker, with your own modules. Keep data"
            " in a bucket."
        )
    scripts = {
        "job.sh": job_script(job, config),
        "progress.sh": _script("vit_jax.launch.progress", job.workdir),
        "notes-folder": job.path(NOTES_FOLDER),
        "python-version": f"{job.python}\n",
        "requirements.txt": "".join(f"{line}\n" for line in wanted if line not in job.addresses),
    }
    if job.variables:
        scripts["env.sh"] = "".join(
            f"export {name}={shlex.quote(value)}\n" for name, value in job.variables.items()
        )
    if job.benchmark:
        scripts["prints-a-report"] = ""
    try:
        files = {f"code/{name}": path.read_bytes() for name, path in sources.items()}
    except OSError as error:
        raise UserError(f"Cannot ship {error.filename}: {error.strerror}.") from None
    if keys := [name for name in sources if _holds_credential(files[f"code/{name}"])]:
        raise UserError(
            f"A private key or a login is in {', '.join(str(sources[name]) for name in keys)}, and would be "
            "sent with the code. Move it out of what is sent. If the workers need it, add: "
            """--env=KEY="$(cat FILE)" --setup='printenv KEY > code/key'"""
        )
    files |= {name: (HERE / name).read_bytes() for name in _FIXED_FILES}
    files |= {name: os.fsencode(text) for name, text in scripts.items()}
    executable = frozenset(f"code/{name}" for name, path in sources.items() if os.access(path, os.X_OK))
    return Bundle(files, executable, tuple(sources.values()), tuple(sorted(own)))


def job_script(job: Job, config: str) -> str:
    overrides = [f"--config.{key}={value}" for key, value in job.overrides.items()]
    flags = [f"--config={config}", f"--workdir={job.workdir}", *overrides, "--platform=tpu"]
    flags += ["--overwrite"] if job.overwrite else []
    flags += [f"--import={module}" for module in job.imports]
    # A replacement slice then starts without compiling. A benchmark is there to time the compiler.
    cache = _CACHE.format(folder=shlex.quote(job.path(CACHE_FOLDER)))
    return _script("vit_jax", job.command, *flags, before="" if job.benchmark else cache)


def requirements() -> list[str]:
    """The tested list as well as the declared one, since a checkout's metadata is as old as its install."""
    tested = (HERE / "constraints.txt").read_text().partition("# For the tests alone")[0].splitlines()
    wanted = ["jax[tpu]", *(line for line in tested if not line.startswith(("#", "tensorflow==")))]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        wanted += [line for line in importlib.metadata.requires("vit-jax") or [] if "extra ==" not in line]
    return wanted


def included(job: Job) -> dict[str, Path]:
    """The --include files, by their path from the current folder, which the workers see too."""
    paths = {given: Path(os.path.abspath(given)) for given in job.include}
    for given, path in paths.items():
        if not path.exists():
            raise UserError(f"--include={given} does not exist.")
        if not path.is_relative_to(Path.cwd()):
            raise UserError(
                f"--include={given} is outside the current folder. Launch from a folder above it."
            )
    return _expand({str(path.relative_to(Path.cwd())): path for path in paths.values()})


def _holds_credential(content: bytes) -> bool:
    # The search for fixed text is many times faster, which matters for 500 MB.
    return (b"PRIVATE KEY" in content or b"refresh_token" in content) and bool(_CREDENTIAL.search(content))


def _expand(paths: dict[str, Path]) -> dict[str, Path]:
    return {
        (name / file.relative_to(path)).as_posix(): file
        for name, path in paths.items()
        for file in _files_in(path)
    }


def _place_config(config: str) -> tuple[str, dict[str, Path]]:
    """--config as the workers must spell it, and its file, if it has one."""
    match = re.fullmatch(r"(.*\.json)()", config) or re.fullmatch(r"(.*?\.py)((?::.*)?)", config)
    if not match or storage.is_remote(config):
        return config, {}
    path = Path(os.path.abspath(os.path.expanduser(match[1])))
    inside = path.is_relative_to(Path.cwd())
    folder = path.parent.relative_to(Path.cwd()) if inside else Path("user_config")
    name = (folder / path.name).as_posix()
    return f"{name}{match[2]}", {name: path}


def _files_in(path: Path) -> Iterator[Path]:
    """Hidden files, virtual environments and other launches stay behind, unless they are named outright."""
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            unwanted = child.name.startswith(".") or child.name in _LEFT_OUT
            if child.is_dir():
                unwanted |= child == record.home() or any((child / mark).exists() for mark in _MARKS)
            loop = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not unwanted and not loop:
                yield from _files_in(child)


def _script(module: str, *arguments: str, before: str = "") -> str:
    """Runs the module with these arguments, and then any that the script is given."""
    return f'{_PREAMBLE}{before}exec python -m {module} {shlex.join(arguments)} "$@"\n'
