"""Makes many jobs from one command line, by filling in ``{cc}`` and the like.

Only what varies is made again for each job. An environment that varies is sent as the first job's
plus the differences, so the instance stores it once.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from flux.job._submission import Submission
from flux_cmd.submission.bulk import BulkOptions, SweepJob
from flux_cmd.submission.options import check_event, warn_once
from flux_common.formats.eventlog import compact_json

MAX_JOBS = 1_000_000
_NOT_IN_A_SUBMISSION = {"cc", "bcc", "log", "log_stderr"}
#: When only the command varies, one jobspec is built with this in its place, and is cut there.
_COMMAND_MARK = ["\0"]


class Sweep:
    """``flux bulksubmit`` has ``lists`` of inputs, and ``flux submit`` has none.

    Each job has ``inputs``, one from each list, and ``seq`` is the number of that combination.
    """

    def __init__(
        self, options: BulkOptions, command: list[str], lists: int = 0, define: Sequence[str] = ()
    ) -> None:
        if not command:
            raise ValueError("job command and arguments are missing")
        check_event(options.wait_event)
        self._options = options
        self._command = command
        self._replacements = None
        if lists or options.cc or options.bcc:
            from flux_cmd.submission.replacements import Replacements

            self._replacements = Replacements(define, lists)
        # Every text is looked at, so that a bad one is refused before the first job is made.
        self._command_varies = self._vary(command)
        self.varying = {
            name: value
            for name, value in vars(options).items()
            if isinstance(value, (str, list)) and self._vary(value)
        }
        self._options_vary = bool(self.varying.keys() - _NOT_IN_A_SUBMISSION)
        self._first: Submission | None = None
        self._around_command = ("", "")
        self._base: dict[str, str] = {}

    def _vary(self, texts: str | list[str]) -> bool:
        texts = [texts] if isinstance(texts, str) else texts
        if self._replacements:
            return any([*map(self._replacements.occur_in, texts)])
        if any("{cc}" in text.replace("${cc}", "") for text in texts):
            warn_once("{cc} stays as it is, because neither --cc nor --bcc is given")
        return False

    def filled(
        self, inputs: Sequence[str], seq: int, cc: str | None
    ) -> tuple[BulkOptions, list[str]]:
        """The options and the command of one job."""
        options, command = self._options, self._command
        if not self._replacements:
            return options, command
        fill = partial(self._replacements.fill, inputs, seq, cc)
        options = copy.copy(options) if self.varying else options
        for name, value in self.varying.items():
            is_text, is_rule = isinstance(value, str), name == "env"
            vars(options)[name] = (
                fill(str(value)) if is_text else [fill(each, is_rule) for each in value]
            )
        return options, list(map(fill, command)) if self._command_varies else command

    def copies(self, inputs: Sequence[str] = (), seq: int = 0) -> tuple[int, Iterable[str]]:
        """How many copies of the job there are, and what ``{cc}`` stands for in each."""
        cc, bcc = self._options.cc, self._options.bcc
        if cc is None and bcc is None:
            return 1, [""]
        if cc is not None and bcc is not None:
            raise ValueError("specify only one of --cc or --bcc")
        from flux_common.formats.idset import IDSET_INVALID_ID, IDset

        option, text = "--bcc" if cc is None else "--cc", cc or bcc or ""
        if self._replacements and inputs:
            text = self._replacements.fill(inputs, seq, "", text)
        limit = f"{option} must name from 1 to {MAX_JOBS} copies"
        try:
            ids = IDset(text)
        except ValueError as error:
            if re.search("[1-9][0-9]{9}", text):
                limit += f", with ids below the limit of {IDSET_INVALID_ID}"
                raise ValueError(limit) from None
            raise ValueError(f"{option}: {error}") from None
        if not 0 < len(ids) <= MAX_JOBS:
            raise ValueError(f"{limit}, which is the limit for one command")
        return len(ids), map(str, ids)

    def jobs(self, inputs: Sequence[str] = (), seq: int = 0) -> Iterator[SweepJob]:
        """All the copies of the job for these inputs."""
        for cc in self.copies(inputs, seq)[1]:
            options, command = self.filled(inputs, seq, cc)
            submission = self._submission(options, command)
            if options.cc is not None:
                overrides = submission.overrides | {"FLUX_JOB_CC": cc}
                submission = submission._replace(overrides=overrides)
            yield submission, options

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
            return submission  # An override can set a variable, but cannot remove one.
        overrides = {k: v for k, v in variables.items() if (k, v) not in self._base.items()}
        return submission._replace(environment=self._first.environment, overrides=overrides)
