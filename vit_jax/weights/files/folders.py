"""A model's folder, on disk, in a bucket or on the Hugging Face Hub, and the settings files in it."""

import contextlib
import dataclasses
import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vit_jax import faults, storage
from vit_jax.data import listing
from vit_jax.errors import TemporaryFailure, UserError
from vit_jax.weights.files import containers
from vit_jax.weights.files.tensors import Listing

TENSOR_FILES = ("model.safetensors", "pytorch_model.bin")
# Few models have these, and whoever fetched a model's weights fetched them first.
_RARE_FILES = ("adapter_config.json", "processor_config.json")


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object whose values are checked as they are read."""

    origin: str
    values: Mapping[str, Any]

    def get(self, key: str, default: Any, *kinds: type) -> Any:
        """The value, which must have one of `kinds` or else the default's type. Null is absent."""
        value = self.values.get(key)
        if value is None:
            return default
        if not isinstance(value, kinds or ((int, float) if isinstance(default, float) else type(default))):
            raise self.error(key, "is not a valid value")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.origin, self.get(key, {}))

    def numbers(self, key: str, default: tuple[float, ...], *lengths: int) -> tuple[Any, ...]:
        """A list with one of `lengths`. A lone number is repeated to the first of them."""
        value = self.get(key, default, list, tuple, int, float)
        numbers = tuple(value) if isinstance(value, list | tuple) else (value,) * lengths[0]
        if len(numbers) not in lengths or not all(isinstance(n, int | float) for n in numbers):
            raise self.error(key, f"should be {' or '.join(map(str, sorted(set(lengths))))} numbers")
        return numbers

    def sides(self, key: str, default: tuple[int, ...], length: int = 2) -> tuple[Any, ...]:
        sides = self.numbers(key, default, length)
        if not all(isinstance(side, int) and side > 0 for side in sides):
            raise self.error(key, "is not an image size")
        return sides

    def choose(self, key: str, default: Any, meanings: Mapping[Any, Any]) -> Any:
        value = self.get(key, default, str, int, bool)
        if value not in meanings:
            raise self.error(key, f"is not supported; vit-jax builds {', '.join(map(repr, meanings))}")
        return meanings[value]

    def require(self, **expected: Any) -> None:
        """Refuses any other value of a setting that changes the outputs but not the tensors."""
        for key, value in expected.items():
            self.choose(key, value, {value: value})

    def error(self, key: str, problem: str) -> UserError:
        return UserError(f"{self.origin}: {key}={self.values.get(key)!r} {problem}.")


@dataclasses.dataclass(frozen=True)
class Folder:
    origin: str
    find: Callable[[str], storage.Path | None]
    unread: Callable[[], list[str]] = list  # Its files that nobody has asked for. The Hub's are not listed.
    chosen: str = ""  # The file of weights that the user named.

    def settings(self, name: str) -> Settings | None:
        if (path := self.find(name)) is None:
            return None
        if not isinstance(values := storage.read_json(path), dict):
            raise UserError(f"{self.origin}/{name} should hold a JSON object.")
        return Settings(f"{self.origin}/{name}", values)

    @contextlib.contextmanager
    def listed(self, candidates: tuple[str, ...]) -> Iterator[tuple[Listing, str]]:
        """The first of these files that it has, whole or in shards, and its name for messages."""
        fault, candidates = None, (self.chosen,) if self.chosen in candidates else candidates
        for name in (form for whole in candidates for form in (whole, f"{whole}.index.json")):
            try:
                if not self.find(name):
                    continue
            except TemporaryFailure as error:  # The same weights may be cached in another form.
                fault = fault or error
                continue
            index = None if name in candidates else self.settings(name)
            files = sorted(set(map(str, index.get("weight_map", {}).values()))) if index else [name]
            with contextlib.ExitStack() as stack:
                shards = [stack.enter_context(self._listed(file)) for file in files]
                tensors = {tensor: x for shard in shards for tensor, x in shard.tensors.items()}
                first = shards[0] if shards else Listing({})
                yield dataclasses.replace(first, tensors=tensors), f"{self.origin}/{name}"
                return
        raise fault or UserError(f"{self.origin} has no weights: expected {' or '.join(candidates)}.")

    def _listed(self, name: str) -> contextlib.AbstractContextManager[Listing]:
        if (path := self.find(name)) is None:
            raise UserError(f"{self.origin} lacks {name}, which its index lists; fetch it again.")
        return containers.listed(path, f"{self.origin}/{name}")


def stored(path: storage.Path, chosen: str = "") -> Folder:
    asked = set()

    def find(name: str) -> storage.Path | None:
        asked.add(name)
        return path / name if (path / name).exists() else None

    def unread() -> list[str]:
        """With any adapter that peft saved under a name, in a folder of its own."""
        own = sorted(set(listing.names_in(str(path))) - asked)
        inner = (f"{name}/{_RARE_FILES[0]}" for name in own if not re.search(r"\.|^checkpoint", name))
        return [*own, *filter(find, inner)]

    return Folder(str(path), find, unread, chosen)


def looks_like_repo(location: str) -> bool:
    owner, _, name = location.partition("/")
    return owner[:1].isalnum() and bool(name) and "/" not in name and not storage.as_path(owner).exists()


def on_hub(location: str) -> Folder:
    """`hf:OWNER/NAME`, with an optional `@REVISION`. Files are fetched, and cached, as they are asked for."""
    return Folder(location, functools.cache(functools.partial(fetch_from_hub, location)))


# A location of weights, and the choices that may follow it: `#KEY`, `#HEIGHTxWIDTH` and `#NAME=VALUE`.


_SIZE = re.compile(r"([1-9]\d*)x([1-9]\d*)")


@dataclasses.dataclass(frozen=True)
class Location:
    path: str  # Or hf:OWNER/NAME.
    key: str = ""  # Which of the file's models.
    size: tuple[int, int] | None = None  # Of the images that it was trained on.
    stated: Mapping[str, str] = dataclasses.field(default_factory=dict)


def split_step(location: storage.PathLike) -> tuple[str, str]:
    """A workdir, and "best" or "last" if it ends in `@best` or `@last`."""
    path, _, which = str(location).rpartition("@")
    return (path, which) if which in ("best", "last") else (str(location), "")


def parse_location(location: storage.PathLike) -> Location:
    """A file whose own name has a # in it is still that file."""

    def exists(path: str) -> bool:
        is_short = all(len(part.encode(errors="replace")) < 256 for part in path.split("/"))
        return (
            bool(path) and is_short and any(storage.as_path(x).exists() for x in {path, split_step(path)[0]})
        )

    path, keys, sizes = str(location), [], []
    stated: dict[str, str] = {}
    while "#" in path and (path.startswith("hf:") or not exists(path)):
        path, _, choice = path.rpartition("#")
        name, equals, value = choice.partition("=")
        if size := _SIZE.fullmatch(choice):
            sizes.append((int(size[1]), int(size[2])))
        elif not equals:
            keys.append(choice)
        elif name == "ignore":
            stated[name] = f"{value},{stated.get(name, '')}"
        else:
            stated.setdefault(name, value)
    if path != str(location) and not path.startswith("hf:") and not exists(path):
        return Location(str(location))
    if len(keys) > 1 or len(sizes) > 1:
        raise UserError(f"{location} may end in one key and one size, as in {path}#teacher#224x448.")
    return Location(path, keys[0] if keys else "", sizes[0] if sizes else None, stated)


# One file from the Hugging Face Hub. "It does not exist" and "the Hub did not say" are kept apart.


_PAUSES = (1, 4, 10)  # Seconds. The Hub's client retries its look-ups itself, but not a download's 503.


def fetch_from_hub(location: str, name: str) -> storage.Path | None:
    """The cached file, or None if the model has no such file."""
    import huggingface_hub
    from huggingface_hub import constants, errors

    repo, _, revision = location.removeprefix("hf:").partition("@")
    pauses = list(_PAUSES)

    def cached(file: str) -> object:
        """A path, a mark that the Hub once said that there is no such file, or None."""
        return huggingface_hub.try_to_load_from_cache(repo, file, revision=revision or None)

    while True:
        try:
            return storage.Path(huggingface_hub.hf_hub_download(repo, name, revision=revision or None))
        except errors.HFValidationError:
            raise UserError(f"{location} is not a Hugging Face name; write hf:OWNER/NAME.") from None
        except errors.LocalEntryNotFoundError as error:
            # In offline mode the user has said that the cache is all there is.
            configs = ("config.json", "adapter_config.json", "open_clip_config.json")
            if cached(name) or (constants.HF_HUB_OFFLINE and any(map(cached, configs))):
                return None
            if name in _RARE_FILES and any(isinstance(cached(file), str) for file in TENSOR_FILES):
                return None
            if constants.HF_HUB_OFFLINE:
                raise UserError(
                    f"{location} is not in the local cache, and HF_HUB_OFFLINE is set. Unset it, or download"
                    " the model elsewhere and give its folder."
                ) from None
            raise _explain(location, name, error.__cause__ or error) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # A download that breaks off raises the HTTP or Xet library's own errors.
            if faults.classify(error) == faults.Fault.FULL:
                raise faults.disk_full(constants.HF_HUB_CACHE) from error
            if not isinstance(failure := _explain(location, name, error), TemporaryFailure) or not pauses:
                raise failure from error
        time.sleep(pauses.pop(0))


def _explain(location: str, name: str, cause: BaseException) -> Exception:
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status and 400 <= status < 500 and status not in (408, 429):
        return UserError(
            f"Hugging Face answered {status} for {name} of {location}. Check the name; for a private or"
            " gated model, run `hf auth login`."
        )
    if isinstance(cause, PermissionError):
        return UserError(
            f"{location} cannot be cached: {cause}. Set HF_HOME to a folder that you may write to."
        )
    reason = f"it answered {status}" if status else str(cause).strip().partition("\n")[0] or repr(cause)
    return TemporaryFailure(
        f"{name} of {location} is not in the local cache, and Hugging Face did not serve it ({reason})."
        " If the fault passes, a rerun will go on. With no network, download the model elsewhere and give"
        " its folder."
    )
