from functools import partial
from typing import Annotated

from typer import Argument

from flux.job._building.near_misses import warn_once
from flux_cmd.submission.bulk import Bulk, BulkOptions
from flux_cmd.submission.options import whole_jobspec
from flux_cmd.submission.sweep import Sweep, copies


def main(
    options: BulkOptions,
    command: Annotated[list[str] | None, Argument(metavar="COMMAND...")] = None,
) -> int:
    """Queue a job, or many copies of it, and print the ids.

    Example: flux submit --cc=1-100 --wait --progress ./simulate --seed={cc}
    """
    total, numbers = copies(options.cc, options.bcc)
    if options.cc or options.bcc:
        from flux_cmd.submission.replacements import Replacements

        replacements = Replacements([], 0)
        sweep = Sweep(options, command or [], replacements.occur_in)
        entries = (sweep.entry(partial(replacements.fill, (), 0, cc), cc) for cc in numbers)
    else:
        sweep = Sweep(options, command or [], _has_nothing_to_fill)
        entries = (sweep.entry(lambda text, _is_rule: text, cc) for cc in numbers)
    if not options.dry_run:
        return Bulk(options, entries, total).run()
    for entry in entries:
        print(whole_jobspec(entry.submission))
    return 0


def _has_nothing_to_fill(text: str) -> bool:
    if "{cc}" in text.replace("${cc}", ""):
        warn_once("{cc} stays as it is, because neither --cc nor --bcc is given")
    return False
