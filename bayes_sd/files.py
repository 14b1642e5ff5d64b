"""Where the shipped files are, and the one way in which any file is unpacked, decoded or written."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import os
import secrets
import stat
import tempfile
import tomllib
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from bayes_sd.errors import InputError

_PACKAGE = Path(__file__).parent
# A wheel carries models/ and data/ inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
MODELS_DIR = _ROOT / "models"
DATA_DIR = _ROOT / "data"
MAX_TOML_BYTES, MAX_TEXT_BYTES = 4 * 2**20, 64 * 2**20
ZIP_START = b"PK\x03\x04"
_PIECE_BYTES = 2**22


def user_path(path: str | os.PathLike[str]) -> Path:
    """With a leading ~ expanded. `Path.expanduser` would raise for a name such as ~old.csv."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """Where bayes_sd keeps what it can make again."""
    from platformdirs import user_cache_path

    return user_path(os.environ.get("BAYES_SD_CACHE") or user_cache_path("bayes_sd"))


def _zstandard(file: IO[bytes]) -> IO[bytes]:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(file, "zstd"))


def _only_member(file: IO[bytes]) -> IO[bytes]:
    """A zip file of several members stays as it is, since a workbook is one."""
    with suppress(zipfile.BadZipFile):
        archive = zipfile.ZipFile(file)
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
        if len(names) == 1:
            return archive.open(names[0])
    file.seek(0)
    return file


_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": _zstandard,
    ZIP_START: _only_member,
}


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """An ordinary file's bytes, unpacked as they are read if it is compressed."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a path")
    try:
        if not stat.S_ISREG(mode := path.stat().st_mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device; save it to a file first"
            raise InputError(f"{path}: not a file but {kind}")
        with path.open("rb") as file:
            start = file.peek()
            unpack = next((unpack for sign, unpack in _UNPACKERS.items() if start.startswith(sign)), None)
            with unpack(file) if unpack else file as content:
                yield content
    # zipfile raises a RuntimeError for a password, or for a method that it lacks.
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut off ({str(error)[:120]})"
        raise InputError(f"cannot read {path}: {cause}") from error


def read_start(path: Path) -> bytes:
    """Enough of a file to tell its kind. Kinds that nothing here reads are refused."""
    with opened(path) as file:
        start = file.read(2**16)
    if not start:
        raise InputError(f"{path}: the file is empty")
    if start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]:
        raise InputError(f"{path}: an archive of several files; unpack it, and name the folder")
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: an old or password-protected Excel file; save it as plain .xlsx or CSV")
    return start


def size_of(path: Path, limit: int) -> int:
    """The bytes that a file unpacks to. They are counted without being kept, and only to past the limit."""
    with opened(path) as file:
        if isinstance(getattr(file, "raw", None), io.FileIO):
            return path.stat().st_size
        size = 0
        while size <= limit and (piece := file.read(_PIECE_BYTES)):
            size += len(piece)
        return size


def check_size(path: Path, limit: int, kind: str, advice: str = "") -> int:
    if (size := size_of(path, limit)) > limit:
        what = f"{size / 2**20:,.0f} MB is" if size == path.stat().st_size else "unpacked, it is"
        raise InputError(f"{path}: {what} over the limit of {limit >> 20:,} MB for {kind}{advice}")
    return size


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES, kind: str = "a text file") -> bytes:
    size = check_size(path, limit, kind)
    with opened(path) as file:
        return file.read(size)


def decode(data: bytes) -> str:
    """By its byte-order mark, or else as UTF-8, or else as Excel on Windows saves it."""
    from charset_normalizer import from_bytes

    # Its guessing by language is turned off, so the first encoding that fits all bytes is taken.
    encodings = ["ascii", "utf_8", "utf_16", "cp1252", "latin_1"]
    found = from_bytes(data, 1, 1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False)
    return str(found.best())


def has_nuls(start: bytes) -> bool:
    return b"\0" in start and not start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, kind: str = "a text file") -> str:
    if has_nuls(read_start(path)):
        raise InputError(f"{path}: a binary file, or UTF-16 without a byte-order mark; expected UTF-8 text")
    text = decode(read_bytes(path, limit, kind))
    if not text or text.isspace():
        raise InputError(f"{path}: the file is empty")
    return text


def text_pieces(path: Path) -> Iterator[str]:
    """A text of any size, in pieces that end with a whole line."""
    with opened(path) as file:
        while piece := file.read(_PIECE_BYTES):
            yield decode(piece + file.readline(_PIECE_BYTES))


def encodable(text: str) -> str:
    """Without the lone surrogates that a file name in another encoding brings, which pandas cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def read_toml(path: str | Path) -> dict[str, Any]:
    text = decode(read_bytes(user_path(path), MAX_TOML_BYTES, "a TOML file"))
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error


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
