"""The entry point of ``flux``. Whatever goes wrong here, the user gets a line, not a traceback."""

import gc
import io
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    gc.disable()  # Importing makes many objects and no garbage.
    _prepare_process()
    from flux_cmd import cli

    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except (OSError, ValueError) as error:
        code = 1
        _flush_quietly()
        cli.warn(error)
    _flush_quietly()
    os._exit(code)  # Tearing the interpreter down would take a tenth of a short command's time.


def _prepare_process() -> None:
    from flux._environment import user_environment

    # Else a socket could become our standard input or output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, mode, number in (("stdin", "r", 0), ("stdout", "w", 1), ("stderr", "w", 2)):
        stream = getattr(sys, name) or open(number, mode, closefd=False)  # noqa: SIM115
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="surrogateescape")
        setattr(sys, name, stream)
    if (original := user_environment().get("LC_CTYPE")) is None:
        os.environ.pop("LC_CTYPE", None)
    else:
        os.environ["LC_CTYPE"] = original


def _flush_quietly() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _dispatch(words: list[str]) -> int:
    from flux_cmd import cli, dispatch

    if words[:1] in (["-V"], ["--version"]):
        words = ["version"]
    target, path = dispatch.resolve(words)
    rest = words[len(path) :]
    gc.freeze()
    gc.enable()
    if callable(target):
        return cli.run(target, path, rest)
    if rest and rest[0] not in ("-h", "--help"):
        raise ValueError(f"{' '.join(['flux', *path])} has no option {rest[0]}")
    print(dispatch.usage(target, path), file=sys.stdout if rest else sys.stderr)
    return 0 if rest else 1
