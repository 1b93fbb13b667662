"""Shows the package's log on stderr, above any progress bar."""

import contextlib
import logging
import sys

from tqdm import tqdm


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # A run must outlive whoever reads its log.
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)
        # absl gives the root logger a handler of its own, which would print each line again.
        record.already_shown = True
        for handler in logging.getLogger().handlers:
            if getattr(handler, "stream", None) is sys.stderr or type(handler).__name__ == "ABSLHandler":
                handler.addFilter(_not_shown)


def _not_shown(record: logging.LogRecord) -> bool:
    return not hasattr(record, "already_shown")


def show(level: int = logging.INFO) -> None:
    """Does nothing if the program has given the `vit_jax` logger a handler already."""
    logger = logging.getLogger("vit_jax")
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.setLevel(level)
