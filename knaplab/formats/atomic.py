"""Writes that replace a file whole or not at all."""

import errno
import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside the target, then rename over it. Links and permissions are kept."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".knaplab-{secrets.token_hex(8)}.tmp")
    try:
        # A rename needs only the folder's permission. For root, access() is always true.
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise OSError(
                errno.EACCES, "The file is read-only: give another name, or allow writing"
            )
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        # The caller has never heard of the draft, so name their file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
