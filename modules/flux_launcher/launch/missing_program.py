"""Linux says "No such file" of a program for more than one reason."""

import os

# As much of a #! line as Linux reads.
_LINE_BYTES = 256


def hint(name: str, path: str | None, cwd: str) -> str:
    """What to add to that error. ``path`` is what was run, if the search found anything."""
    if path is None:
        here = os.path.isfile(os.path.join(cwd, name))
        return f" (it is not on the PATH; did you mean ./{name}?)" if here else ""
    try:
        with open(os.path.join(cwd, path), "rb") as program:
            line = program.readline(_LINE_BYTES).removesuffix(b"\n")
    except OSError:
        return ""
    if line.startswith(b"\x7fELF"):
        return " (the file exists, but the loader that it was built for does not)"
    interpreter = os.fsdecode(line[2:].replace(b"\t", b" ").strip(b" ").partition(b" ")[0])
    if not line.startswith(b"#!") or os.path.exists(os.path.join(cwd, interpreter)):
        return ""
    cause = "; the script has Windows line ends" if interpreter.endswith("\r") else ""
    return f" (its interpreter {interpreter!r} does not exist{cause})"
