"""The file around a record: strict JSON with a format and a version, written atomically."""

import json
import math
import os
import stat
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT, VERSION = "jaxreg.fit", 2
_READABLE = (1, 2)
"""Version 2 only adds keys. The reader of each gives a file without it the meaning that it had."""


def write(path: str | os.PathLike[str], record: dict[str, Any]) -> None:
    """Replace the file whole or not at all, and keep its permissions."""
    fields = {"format": FORMAT, "version": VERSION, **_finite(record)}
    lines = (f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in fields.items())
    text, target = "{\n" + ",\n".join(lines) + "\n}\n", Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {os.fspath(path)!r}: its folder does not exist.")
    old = _replaceable(Path(path))
    draft = target.with_name(f".jaxreg-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="ascii") as file:
            if old is not None:
                _copy_permissions(old, draft)  # Before the text, which may be private.
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _replaceable(target: Path) -> os.stat_result | None:
    """The status of the file that is there, if any. A rename asks only the folder's leave, so ask here."""
    if not target.exists():
        return None
    old, name = target.stat(), os.fspath(target)
    if stat.S_ISDIR(old.st_mode):
        raise IsADirectoryError(f"Cannot save to {name!r}: it is a folder.")
    if not stat.S_ISREG(old.st_mode):
        raise OSError(f"Cannot save to {name!r}: it is a pipe or a device, not a regular file.")
    # For root `os.access` is always true, so the mode is read too.
    is_writable = old.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) and os.access(target, os.W_OK)
    if not is_writable:
        raise PermissionError(f"Cannot save to {name!r}: the file is read-only.")
    return old


def _copy_permissions(old: os.stat_result, draft: Path) -> None:
    """The mode, and the group and owner as far as this user may set them."""
    if hasattr(os, "chown"):  # Windows has none.
        with suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    draft.chmod(stat.S_IMODE(old.st_mode))


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = repr(os.fspath(path))
    try:
        record = json.loads(Path(path).read_bytes(), object_hook=_number)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} is truncated, or is not a saved fit: it is not valid JSON ({error})."
        ) from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f'{name} is not a saved fit: it lacks "format": "{FORMAT}".')
    if (version := record.get("version")) not in _READABLE:
        newer = isinstance(version, int | float) and version > VERSION
        raise ValueError(
            f"{name} has format version {version!r}, and this jaxreg reads versions 1 to {VERSION}."
            + " The file is newer; upgrade jaxreg." * newer
        )
    return record


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as `{"$float": "nan"}`."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        plain = set(map(type, value)) == {float} and math.isfinite(sum(value))
        return value if plain else [_finite(item) for item in value]
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _number(fields: dict[str, Any]) -> Any:
    return float(str(fields["$float"])) if fields.keys() == {"$float"} else fields
