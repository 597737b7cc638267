"""Reads the files and streams that users name, each up to a limit."""

import re


def read_bytes(path: str, limit: int) -> bytes:
    """The content of a file, or of standard input for ``-``."""
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"{in_words(path)} is over the limit of {limit >> 20} MiB")
    return content


def read_text(path: str, limit: int, nul_ok: bool = False) -> str:
    """Text without a byte-order mark, and with Unix line ends."""
    text = read_bytes(path, limit).decode("utf-8-sig", "surrogateescape")
    if "\0" not in text:
        return re.sub("\r\n?" if "\n" not in text else "\r\n", "\n", text)
    if not nul_ok:
        raise ValueError(f"{in_words(path)} has NUL bytes in it: save it as UTF-8, not UTF-16")
    return text


def in_words(path: str) -> str:
    return "standard input" if path == "-" else path
