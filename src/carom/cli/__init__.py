"""The `carom` command. Modules here import torch only once a command needs it."""

import errno
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import TextIOWrapper

from carom.errors import CaromError


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Show carom's warnings, and with -v all that it logs."""
    logger = logging.getLogger("carom")
    level = logger.level
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def main(arguments: Sequence[str] | None = None) -> None:
    from carom.cli.commands import app

    if isinstance(sys.stdout, TextIOWrapper):  # a log in a legacy encoding cannot hold every file name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _logging_to_stderr():
            app(args=arguments, prog_name="carom")
    except CaromError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        sys.exit(f"error: {error}." + (" Free some space, then repeat the command to continue." if full else ""))
    except (RuntimeError, MemoryError) as error:
        from carom.engine.hardware import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        sys.exit("error: Out of memory. Repeat the command with a smaller --batch-size to continue.")
