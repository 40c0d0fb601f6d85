"""Reading and writing the stored formats' files, with errors that name the file and the cause."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ._errors import ArgumentError, bad_argument, kind_of


def checked_path(path: object, argument: str, of: str) -> str:
    if not isinstance(path, (str, os.PathLike)) or not os.fsdecode(path) or "\0" in os.fsdecode(path):
        raise bad_argument(argument, kind_of(path), "a file's path", of=of)
    return os.path.expanduser(os.fsdecode(path))


@contextmanager
def reading(path: str, what: str, of: str) -> Iterator[BinaryIO]:
    """The open file. A `ValueError` from the block is taken for a fault of its content."""
    failure = f"{of}: cannot read the {what} {path}"
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe could wait for ever
            raise ValueError("it is a folder or a device, not a file")
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError as error:
        where = "" if os.path.isabs(path) else f" in {os.getcwd()}"
        raise ArgumentError(f"{failure}: there is no such file{where}") from error
    except OSError as error:
        raise ArgumentError(f"{failure}: {error.strerror or error}") from error
    except ValueError as error:
        raise ArgumentError(f"{failure}: {error}") from None


def write_atomically(path: str, what: str, data: bytes) -> None:
    """A reader sees the old file or the new one, even after a crash. Links and permissions are kept."""
    with _beside(path, what) as (draft, target):
        with draft.open("wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def check_writable(path: str, what: str) -> None:
    with _beside(path, what):
        pass


@contextmanager
def _beside(path: str, what: str) -> Iterator[tuple[Path, Path]]:
    """A new empty file, and the file that it may replace: the one that `path` names, or links to."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise ArgumentError(f"cannot write the {what} {path}: it is a folder or a device, expected a file's path")
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        draft.touch(exist_ok=False)
        try:
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:  # its message would name the draft
        raise OSError(error.errno, f"cannot write the {what}: {error.strerror or error}", path) from None
