"""Reports an error in a user's own source, data set or augmentation by its place in their file."""

import contextlib
import sys
from collections.abc import Iterator

from vit_jax.errors import RunFailed, UserError, in_users_code


@contextlib.contextmanager
def blamed(what: str, owner: object) -> Iterator[None]:
    """For calls into `owner`, a class or an instance. `what` begins the message."""
    try:
        yield
    except (UserError, RunFailed, MemoryError):
        raise
    except Exception as error:
        module = (owner if isinstance(owner, type) else type(owner)).__module__
        file = getattr(sys.modules.get(module), "__file__", None) or module
        raise UserError(f"{what} failed: {in_users_code(error, file)}") from error
