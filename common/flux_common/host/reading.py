"""Reads the files and streams that users name, each up to a limit.

The path ``-`` is standard input. What cannot be used is refused with a ``ValueError``.
"""

from collections.abc import Iterator
from io import BufferedReader

#: For configurations, and the other small files that people write.
MAX_SETTINGS = 4 << 20
MAX_R = 16 << 20
_MAX_INPUT_LINE = 1 << 20


def read_bytes(path: str, limit: int) -> bytes:
    with _open(path) as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"{in_words(path)} is over the limit of {_size(limit)}")
    return content


def read_text(path: str, limit: int, nul_ok: bool = False) -> str:
    """Text without a byte-order mark, and with Unix line ends.

    Stray bytes are kept, since arguments, paths and environments need not be UTF-8.
    """
    text = _decode(read_bytes(path, limit), path, "surrogateescape", nul_ok)
    return text if "\0" in text else _with_unix_ends(text)


def read_document(path: str, limit: int) -> str:
    """The same for formats such as JSON and TOML, which must be UTF-8 throughout."""
    return _with_unix_ends(_decode(read_bytes(path, limit), path, "strict"))


def read_lines(path: str) -> Iterator[str]:
    """Lines without their ends, as they arrive. The stream may be endless, but no line may."""
    with _open(path) as file:
        while line := file.readline(_MAX_INPUT_LINE + 1):
            if len(line.removesuffix(b"\n")) > _MAX_INPUT_LINE:
                limit = _size(_MAX_INPUT_LINE)
                raise ValueError(f"a line of {in_words(path)} is over the limit of {limit}")
            yield _decode(line, path, "surrogateescape").rstrip("\r\n")


def in_words(path: str) -> str:
    return "standard input" if path == "-" else path


def _open(path: str) -> BufferedReader:
    return open(0 if path == "-" else path, "rb", closefd=path != "-")


def _size(limit: int) -> str:
    return f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"


def _with_unix_ends(text: str) -> str:
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


def _decode(content: bytes, path: str, errors: str, nul_ok: bool = False) -> str:
    refusal = f"{in_words(path)} is not UTF-8 text"
    if b"\0" in content and not nul_ok:
        raise ValueError(f"{refusal}, for it has NUL bytes in it: save it as UTF-8, not UTF-16")
    try:
        return content.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{refusal}, at line {line}: save it as UTF-8") from None
