import sys
from itertools import takewhile
from typing import Annotated

from typer import Argument, Option

import flux
from flux.job import JobID
from flux.job._control import job_raise_async
from flux_cmd.jobs.control import Message, Severity, act_on, note_from


def main(
    words: Annotated[list[str], Argument(metavar="JOBID... [--] [MESSAGE]...")],
    kind: Annotated[
        str, Option("-t", "--type", metavar="TYPE", help="One word; by default cancel.")
    ] = "cancel",
    severity: Severity = 0,
    message: Message = None,
) -> int:
    """Raise an exception on jobs. Severity 0, the default, ends them.

    Example: flux job raise -s 4 -t slow $(flux job last) -- falling behind
    """
    # The parser drops the "--", and a word of a message may look like an id, as "for" does.
    after_dashes = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    candidates = words[: len(words) - after_dashes] or words
    ids = [JobID(word) for word in (words[0], *takewhile(_is_id, candidates[1:]))]
    note, handle = note_from(message, words[len(ids) :]), flux.Flux()
    failures = act_on(ids, lambda job: job_raise_async(handle, job, kind, severity, note), "raise")
    return 1 if failures else 0


def _is_id(word: str) -> bool:
    try:
        JobID(word)
    except ValueError:
        return False
    return True
