from typing import Annotated

from typer import Option

import flux
from flux_cmd import cli, job_table
from flux_cmd.job_search import BAD_EXPRESSION, Expression, Search, Terms
from flux_cmd.named_formats import NamedFormat, choose_format
from flux_cmd.terminal import remark

_IDS = "{id.f58}"
_FORMATS = job_table.FORMATS | {
    "default": NamedFormat("Only the ids", _IDS),
    "full": job_table.FORMATS["default"],
}


def main(
    terms: Terms,
    search: Search,
    inactive_too: Annotated[bool, Option("-a", help="Include inactive jobs.")] = False,
    count: Annotated[
        int, Option("-c", "--count", metavar="N", min=0, help="At most N jobs (1000); 0 is all.")
    ] = 1000,
    format: Annotated[
        str | None, Option("-o", "--format", metavar="FORMAT", help="As for flux jobs, or full.")
    ] = None,
    no_header: Annotated[bool, Option("-n", "--no-header", help="Print no headings.")] = False,
) -> int:
    """List the active jobs whose names match a regular expression, or whose ids are in ID..ID.

    Both may be given. name:PATTERN is a pattern even if it looks like a range. The exit code is 1
    if no job matches.

    Example: flux pgrep -a -o full '^sweep-[0-9]+$'
    """
    try:
        expression = Expression(terms)
    except ValueError as error:
        cli.warn(error)
        return BAD_EXPRESSION
    text = choose_format(format, _FORMATS, "FLUX_PGREP_FORMAT_DEFAULT", "flux-jobs")
    if text is None:
        return 0
    table = job_table.job_format(text)
    jobs = expression.find(flux.Flux(), search, inactive_too)
    table.print(jobs[: count or None], header=bool(jobs) and not no_header and text != _IDS)
    if 0 < count < len(jobs) and "--count" not in search.given:
        remark(f"warning: {len(jobs)} jobs match, of which {count} are shown; see --count")
    return 0 if jobs else 1
