"""Imports of optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Add to a failed import the command that installs versions which work together."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This part of jsvd needs the '{extra}' extra, which failed to import ({error}). "
            f'In a checkout of jsvd, run: pip install ".[{extra}]"'
        ) from error
