from typing import Annotated, Any

from typer import Argument

import flux
from flux.job import JobID
from flux_cmd.framework.values import parse_setting
from flux_common.formats.fields import set_treedict
from flux_common.host.reading import MAX_SETTINGS, read_text


def main(
    jobid: Annotated[str, Argument(metavar="JOBID")],
    settings: Annotated[list[str], Argument(metavar="KEY=VALUE...")],
) -> None:
    """Attach notes to an active job. Listings show them as {user.KEY}.

    A value is JSON or else text. null removes the key, and - is read from standard input.

    Example: flux job memo $(flux job last) sweep.step=3
    """
    if [setting.partition("=")[2] for setting in settings].count("-") > 1:
        raise ValueError("memo: only one value can be read from standard input")
    memo: dict[str, Any] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not (key and equals):
            raise ValueError(f"memo: {setting!r} is not KEY=VALUE")
        text = read_text("-", MAX_SETTINGS) if value == "-" else value
        set_treedict(memo, *parse_setting(f"{key}={text}"))
    request = {"id": int(JobID(jobid)), "memo": memo}
    flux.Flux().rpc("job-manager.memo", request).get()
