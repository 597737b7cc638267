import re
from typing import Annotated, Any

from typer import Argument, Option

import flux
from flux.job._building.directives import find_directives
from flux.job._building.files import MAX_CARRIED, packed
from flux_cmd.framework.syntax import Syntax
from flux_cmd.submission.nest import NestOptions
from flux_cmd.submission.options import submit_one, whole_jobspec
from flux_common.host.reading import in_words, read_text


def main(
    options: NestOptions,
    command: Annotated[list[str] | None, Argument(metavar="[SCRIPT [ARGUMENT...]]")] = None,
    wrap: Annotated[
        bool, Option("--wrap", help="Make a /bin/sh script of the words, or of standard input.")
    ] = False,
) -> int:
    """Queue a script, to run in an instance of its own, and print the job's id.

    The script is copied now, from standard input if none is named. Its lines that start with
    "# flux:" hold options, which those given here override. Its output goes to flux-{{id}}.out.

    Example: flux batch -N4 -t 30m experiment.sh
    """
    words = command or []
    source = words[0] if words and not wrap else "-"
    if wrap:
        script = "#!/bin/sh\n" + (" ".join(words) + "\n" if words else _read(source))
    else:
        script = _read(source)
    if not script.startswith("#!"):
        raise ValueError(f"{in_words(source)} does not appear to start with '#!'; or use --wrap")
    _add_directives(options, script, in_words(source))
    options.output = options.output or "flux-{{id}}.out"
    options.job_name = options.job_name or (words[0] if words else "batch")
    jobspec = options.nest_jobspec(["{{tmpdir}}/script", *words[1:]])
    jobspec.setattr("files.script", packed(script.encode(errors="surrogateescape"), 0o700))
    submission = options.submission(jobspec)
    if options.dry_run:
        print(whole_jobspec(submission))
        return 0
    jobid = submit_one(flux.Flux(), submission)
    if not options.quiet:
        print(jobid)
    return 0


def _read(path: str) -> str:
    # A script may carry an archive at its end, but its first line is text.
    script = read_text(path, MAX_CARRIED, nul_ok=True)
    if "\0" in script[:4] + script.partition("\n")[0]:
        hint = "save a script as UTF-8, or run a program with --wrap"
        raise ValueError(f"{in_words(path)} is not UTF-8 text: {hint}")
    return re.sub(r"\A\s+(?=#!)", "", script)


def _add_directives(options: NestOptions, script: str, name: str) -> None:
    """A list starts with the script's values. Otherwise the last value counts."""
    syntax = Syntax(NestOptions, "batch")
    in_script: dict[str, Any] = {}
    order: list[str] = []
    for number, words in find_directives(script, name):
        try:
            values, given = syntax.parse(words)
        except ValueError as error:
            raise ValueError(f"{name}: line {number}: {error}") from None
        order += given
        for key, value in values.items():
            if isinstance(value, list):
                in_script.setdefault(key, []).extend(value)
            else:
                in_script[key] = value
    options.given = order + options.given
    for key, value in in_script.items():
        typed = vars(options)[key]
        if isinstance(value, list):
            vars(options)[key] = value + (typed or [])
        elif typed == getattr(NestOptions, key):
            vars(options)[key] = value
