"""What the name of a folder, file, array or column says: a split, a class, an id, or nothing."""

import re
import shlex
from collections.abc import Collection, Iterable

from vit_jax.components import Section
from vit_jax.data.splits import ROLE_NAMES
from vit_jax.errors import UserError

EXACT = {alias: role for role, aliases in ROLE_NAMES.items() for alias in aliases}
_WORDS = EXACT | {
    **dict.fromkeys(("trn", "trainset", "traindata", "trainval"), "train"),
    **dict.fromkeys(("dev", "eval", "evaluation", "validate", "valset", "validset"), "validation"),
    **dict.fromkeys(("tst", "testset", "testdata", "holdout"), "test"),
}
# Words for where images are kept or how they are used, and not for what they show.
_FILLERS = re.compile(
    r"(?:image|img|photo|picture|pic|file|jpe?g|png|tiff?|mask|annotation|label|sample|set|dataset)s?|"
    r"data|part|batch|fold|shard|all|raw|resized|original|input|pred|predict|prediction|inference|"
    r"unknown|unlabell?ed|is|in|for|flag|splits?|list|ids?|name|names|paths?"
)
_IDS = {
    *("id", "uid", "uuid", "patient", "subject", "participant", "lesion", "study", "slide", "video"),
    *("patientid", "subjectid", "lesionid", "studyid", "caseid", "pid"),
}
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?")
_OCCASIONS = {
    *("patient", "study", "series", "case", "scan", "video", "clip", "seq", "sequence", "session", "site"),
    *("camera", "cam", "day", "run", "batch", "year", "date", "hospital", "source", "folder", "directory"),
}


def words(name: str) -> list[str]:
    """PublicTest, public_test and public-test1 all have the words public and test."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def role_of(name: str) -> str | None:
    found = {_WORDS[word] for word in words(name) if word in _WORDS}
    if found == {"train", "validation"}:  # As train_val, beside a test split.
        return "train"
    return found.pop() if len(found) == 1 else None


def has_role_word(name: str) -> bool:
    return any(word in _WORDS for word in words(name))


def is_only_a_role(name: str) -> bool:
    """Whether a name has a role and no word of its own: is_valid and test_images, but not test_tube."""
    return bool(role_of(name)) and all(word in _WORDS or _FILLERS.fullmatch(word) for word in words(name))


def is_container(name: str) -> bool:
    """Whether a folder's name, such as images or HAM10000_images_part_1, says nothing of a class."""
    found = words(re.sub(r"^[A-Za-z]+\d+_", "", name))
    return bool(found) and all(map(_FILLERS.fullmatch, found))


def says_class(title: str) -> bool:
    return bool({*words(title)} & {"label", "labels", "class", "classes", "category", "classid"})


def is_id(title: str) -> bool:
    """As lesion_id and patient are. patient_age is not."""
    found = words(title) or [""]
    return found[-1] in _IDS or (found[0] in _IDS and found[-1] in ("no", "number", "name", "code", "num"))


def is_occasion(name: str) -> bool:
    """Whether a name says when or where images were taken, and not what they show."""
    return bool(_DATE.fullmatch(name)) or " ".join(words(name)) in _OCCASIONS


def without_roles(name: str) -> list[str]:
    return [word for word in words(name) if word not in _WORDS]


def role_of_path(path: str) -> str | None:
    """The innermost part that has a role decides."""
    return next(filter(None, map(role_of, reversed(path.split("/")))), None)


def mention(paths: Iterable[str], *parts: str) -> bool:
    """Whether any path has one of these parts of words. It is far quicker than looking at each path."""
    text = "\n".join(paths).lower()
    return any(part in text for part in parts)


def requested(spec: Section) -> dict[str, str]:
    """The `data.*_split` keys that are set, by role."""
    asked = {"train": spec.train_split, "validation": spec.validation_split, "test": spec.test_split}
    return {role: text for role, text in asked.items() if text}


def setting(key: str, value: str) -> str:
    """A cure as a shell takes it."""
    return f"data.{key}={shlex.quote(value)}"


def ignoring(spec: Section, pattern: str) -> str:
    """The cure that adds to `data.ignore`."""
    return setting("ignore", f"{spec.ignore},{pattern}" if spec.ignore else pattern)


def some(names: Collection[str], most: int = 5) -> str:
    return ", ".join(sorted(names)[:most]) + ", ..." * (len(names) > most)


def parts(text: str) -> list[str]:
    """The splits that an expression such as train[:50%]+val draws on, in lower case."""
    return [re.sub(r"\[.*\]$", "", part.strip()).casefold() for part in text.split("+")]


def named(spec: Section) -> set[str]:
    return {part for text in requested(spec).values() for part in parts(text)}


def split_names(spec: Section, found: Collection[str]) -> dict[str, str]:
    """What to call each split that a source has: by its role, if only it could play that role.

    A name that the user gave is kept, and those joined by + in one key become one split.
    """
    asked, given = requested(spec), named(spec)
    names = {name: name for name in found}
    for role in ROLE_NAMES:
        if any(EXACT.get(name.casefold()) == role for name in found):
            continue
        rivals = [name for name in found if role_of(name) == role and name.casefold() not in given]
        if len(rivals) == 1:
            names[rivals[0]] = role
        elif rivals and role not in asked:
            raise UserError(
                f"{spec.source} has several splits that could be the {role} split: {', '.join(rivals)}. "
                f"Choose one, or join them as in data.{role}_split={'+'.join(rivals)}."
            )
    for text in asked.values():
        joined = [name for name in found if _same(name) in map(_same, parts(text))]
        if "+" in text and "[" not in text and len(joined) == len(parts(text)):
            names |= dict.fromkeys(joined, text)
    return names


def _same(name: str) -> str:
    return EXACT.get(name.casefold(), name.casefold())
