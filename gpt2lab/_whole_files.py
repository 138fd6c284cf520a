"""Write files so that a reader, a crash or a full disk finds each either as it was or whole."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def write_files(files: Mapping[Path, bytes]) -> None:
    """Write all under private names, then rename them: the first last, as it may link to the rest. Raises OSError."""
    drafts = {path: path.with_name(f".{uuid.uuid4().hex}.tmp") for path in files}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(files[path])
        for path, draft in reversed(drafts.items()):
            draft.replace(path)
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
