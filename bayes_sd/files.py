"""Where the shipped files are, how a TOML file is read, and how any file is written."""

import os
import secrets
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError

_PACKAGE = Path(__file__).parent
# A wheel carries models/ and data/ inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
MODELS_DIR = _ROOT / "models"
DATA_DIR = _ROOT / "data"
MAX_TOML_BYTES = 4 * 2**20


def user_path(path: str | os.PathLike[str]) -> Path:
    """With a leading ~ expanded. `Path.expanduser` would raise for a name such as ~old.csv."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        with user_path(path).open("rb") as file:
            data = file.read(MAX_TOML_BYTES + 1)
        if len(data) <= MAX_TOML_BYTES:
            return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: a TOML file must be saved as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error
    raise InputError(f"{path}: larger than the limit of {MAX_TOML_BYTES >> 20} MB for a TOML file")


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once it has been written whole."""
    with _destination(path) as target:
        # The suffix is kept because writers choose their format by it.
        scratch = target.with_name(f".{secrets.token_hex(8)}{Path(path).suffix}")
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(target)
        finally:
            with suppress(OSError):
                scratch.unlink()


def check_writable(path: str | Path) -> None:
    """Fail now, and not after the long work whose result goes there."""
    with _destination(path) as target:
        tempfile.TemporaryFile(dir=target.parent).close()


@contextmanager
def _destination(path: str | Path) -> Iterator[Path]:
    """The file behind any link, in a folder that exists. The system's refusals become messages."""
    path = user_path(path)
    try:
        # Replacing a pipe or a device would put an ordinary file where it was.
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device; name a file"
            raise InputError(f"cannot write {path}: it is {kind}")
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        yield target
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
