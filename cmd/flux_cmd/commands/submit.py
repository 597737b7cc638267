from functools import partial
from typing import Annotated

from typer import Argument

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
    is_copied = bool(options.cc or options.bcc)
    sweep = Sweep(options, command or [], lambda text: is_copied and "{cc}" in text)
    entries = (sweep.entry(partial(_fill, number), number) for number in numbers)
    if not options.dry_run:
        return Bulk(options, entries, total).run()
    for entry in entries:
        print(whole_jobspec(entry.submission))
    return 0


def _fill(number: str, text: str, _is_rule: bool) -> str:
    return text.replace("{cc}", number)
