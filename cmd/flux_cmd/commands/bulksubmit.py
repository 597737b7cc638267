from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated

from typer import Argument, Option

from flux_cmd.display.terminal import printable
from flux_cmd.submission.bulk import Bulk, BulkOptions, Entry
from flux_cmd.submission.inputs import Inputs
from flux_cmd.submission.outlets import Outlets
from flux_cmd.submission.replacements import Replacements
from flux_cmd.submission.sweep import MAX_JOBS, Filler, Sweep, copies

_SEPARATORS = {"none": None, r"\0": "\0", r"\n": "\n", r"\r\n": "\n", r"\t": "\t"}
_SHORT_NAMES = {
    "ntasks": "-n",
    "nodes": "-N",
    "cores_per_task": "-c",
    "gpus_per_task": "-g",
    "time_limit": "-t",
}


def main(
    options: BulkOptions,
    command: Annotated[list[str] | None, Argument(metavar="COMMAND... [::: INPUT...]...")] = None,
    shuffle: Annotated[bool, Option("--shuffle", help="Submit in a random order.")] = False,
    sep: Annotated[
        str,
        Option("--sep", metavar="TEXT", help=r"Split files at TEXT, \0, or none for white space."),
    ] = r"\n",
    define: Annotated[
        list[str] | None,
        Option("--define", metavar="NAME=CODE", help="Let {.NAME} be a Python expression of x."),
    ] = None,
) -> int:
    """Queue a job for each line of input, or each combination of several lists.

    A list follows ::: or is in the file after :::: (with a + it is paired, not combined). In the
    command and the options, {} or {0} is an input, {./} its base name, {.//} its directory, {.%}
    drops its extension, and {seq} counts from 0. --dry-run prints a line for each input.

    Example: flux bulksubmit --watch ./fit --alpha={0} {1} ::: 0.1 0.5 ::: data/*.csv
    """
    if not sep:
        raise ValueError("--sep must not be empty")
    inputs = Inputs(command or [], _SEPARATORS.get(sep.lower(), sep))
    replacements = Replacements(define or [], len(inputs.lists))
    sweep = Sweep(options, inputs.command, replacements.occur_in)
    total = _total(options, inputs, replacements)
    order: Sequence[int] = range(inputs.count)
    if shuffle:
        import random

        order = random.sample(order, len(order))

    def entries() -> Iterator[Entry]:
        for seq in order:
            fill = partial(replacements.fill, inputs.combination(seq), seq)
            for number in copies(*_copy_options(options, partial(fill, "")))[1]:
                yield sweep.entry(partial(fill, number), number)

    if not options.dry_run:
        return Bulk(options, entries(), total).run()
    terminal = Outlets(None).terminal
    for seq in order:
        cc = None if options.cc or options.bcc else ""
        fill = partial(replacements.fill, inputs.combination(seq), seq, cc)
        terminal.stdout.say(printable(" ".join(["bulksubmit: submit", *_in_words(sweep, fill)])))
    return 0


def _copy_options(options: BulkOptions, fill: Filler) -> list[str | None]:
    return [text and fill(text, False) for text in (options.cc, options.bcc)]


def _total(options: BulkOptions, inputs: Inputs, replacements: Replacements) -> int:
    if inputs.count > MAX_JOBS:
        total = inputs.count
    elif replacements.occur_in(options.cc or options.bcc or ""):
        fills = (
            partial(replacements.fill, inputs.combination(seq), seq, "")
            for seq in range(inputs.count)
        )
        total = sum(copies(*_copy_options(options, fill))[0] for fill in fills)
    else:
        total = inputs.count * copies(options.cc, options.bcc)[0]
    if not total:
        raise ValueError("no jobs provided for bulk submission: an input list is empty")
    if total > MAX_JOBS:
        raise ValueError(f"that makes {total} jobs, and the limit for one command is {MAX_JOBS}")
    return total


def _in_words(sweep: Sweep, fill: Filler) -> list[str]:
    """The options that vary, and the command."""
    options, command = sweep.filled(fill)
    words = []
    for name in sweep.varying | {name: None for name in ("cc", "bcc") if vars(options)[name]}:
        value = vars(options)[name]
        option = _SHORT_NAMES.get(name, f"--{name.replace('_', '-')}=")
        words += [option + each for each in ([value] if isinstance(value, str) else value)]
    return words + command
