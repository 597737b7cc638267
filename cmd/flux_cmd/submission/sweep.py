"""Makes many jobs from one command line, by filling in ``{cc}`` and the like.

Only what varies is made again for each job. An environment that varies is sent as the first job's
plus the differences, so the instance stores it once.
"""

import copy
import json
import re
from collections.abc import Callable, Iterable

from flux.job._building.near_misses import check_event
from flux.job._submission import Submission
from flux_cmd.submission.bulk import BulkOptions, Entry
from flux_common.formats.eventlog import compact_json

MAX_JOBS = 1_000_000
#: Fills the placeholders of one text. With its second argument true, the result is an --env rule.
Filler = Callable[[str, bool], str]

_OF_THE_SWEEP = {"cc", "bcc", "log", "log_stderr"}
_COMMAND_MARK = ["\0"]


def copies(cc: str | None, bcc: str | None) -> tuple[int, Iterable[str]]:
    """How many copies of a job there are, and what ``{cc}`` stands for in each."""
    if cc is None and bcc is None:
        return 1, [""]
    if cc is not None and bcc is not None:
        raise ValueError("specify only one of --cc or --bcc")
    from flux_common.formats.idset import IDSET_INVALID_ID, IDset

    option = "--bcc" if cc is None else "--cc"
    text, limit = cc or bcc or "", f"{option} must name from 1 to {MAX_JOBS} copies"
    try:
        ids = IDset(text)
    except ValueError as error:
        if re.search("[1-9][0-9]{9}", text):
            raise ValueError(f"{limit}, with ids below the limit of {IDSET_INVALID_ID}") from None
        raise ValueError(f"{option}: {error}") from None
    if not 0 < len(ids) <= MAX_JOBS:
        raise ValueError(f"{limit}, which is the limit for one command")
    return len(ids), map(str, ids)


class Sweep:
    def __init__(
        self, options: BulkOptions, command: list[str], has_placeholder: Callable[[str], bool]
    ) -> None:
        if not command:
            raise ValueError("job command and arguments are missing")
        check_event(options.wait_event)
        self._options = options
        self._command = command
        # Every text is looked at, so that a bad one is refused before the first job is made.
        self._command_varies = any([*map(has_placeholder, command)])
        self.varying = {
            name: value
            for name, value in vars(options).items()
            if isinstance(value, (str, list))
            and any([*map(has_placeholder, [value] if isinstance(value, str) else value)])
        }
        self._options_vary = bool(self.varying.keys() - _OF_THE_SWEEP)
        self._first: Submission | None = None
        self._around_command = ("", "")
        self._base: dict[str, str] = {}

    def filled(self, fill: Filler) -> tuple[BulkOptions, list[str]]:
        options, command = self._options, self._command
        if self.varying:
            options = copy.copy(options)
            for name, value in self.varying.items():
                is_text, is_rule = isinstance(value, str), name == "env"
                vars(options)[name] = (
                    fill(str(value), False) if is_text else [fill(each, is_rule) for each in value]
                )
        return options, [fill(word, False) for word in command] if self._command_varies else command

    def entry(self, fill: Filler, number: str) -> Entry:
        """The job for one filling, whose ``{cc}`` is ``number``."""
        options, command = self.filled(fill)
        submission = self._submission(options, command)
        if options.cc is not None:
            overrides = submission.overrides | {"FLUX_JOB_CC": number}
            submission = submission._replace(overrides=overrides)
        return Entry(submission, options.log, options.log_stderr)

    def _submission(self, options: BulkOptions, command: list[str]) -> Submission:
        if self._options_vary:
            return self._sharing_environment(options.submission_of(command))
        if self._first is None:
            self._first = options.submission_of(_COMMAND_MARK if self._command_varies else command)
            before, _, after = self._first.spec.partition(compact_json(_COMMAND_MARK))
            self._around_command = before, after
        if not self._command_varies:
            return self._first
        return self._first._replace(spec=compact_json(command).join(self._around_command))

    def _sharing_environment(self, submission: Submission) -> Submission:
        if self._first is None:
            self._first, self._base = submission, json.loads(submission.environment or "{}")
        if submission.environment == self._first.environment:
            return submission
        variables = json.loads(submission.environment or "{}")
        if self._base.keys() - variables.keys():
            return submission
        overrides = {k: v for k, v in variables.items() if (k, v) not in self._base.items()}
        return submission._replace(environment=self._first.environment, overrides=overrides)
