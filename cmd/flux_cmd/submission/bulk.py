"""Submits many jobs, a few requests at a time, and follows them if asked to."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import TYPE_CHECKING, Any

import flux
from flux.job import JobID
from flux.job._submission import Submission, requests
from flux.rpc import RPC
from flux_cmd.framework import cli
from flux_cmd.submission.options import RunOptions
from flux_cmd.submission.outlets import OutletPair, Outlets, progress_bar
from flux_common.constants import FLUX_RPC_STREAMING
from flux_common.options import option

if TYPE_CHECKING:
    from flux_cmd.submission.following import Follower

_REQUESTS_IN_FLIGHT = 2


class BulkOptions(RunOptions):
    """The options of ``flux submit`` and ``flux bulksubmit``."""

    cc: str | None = option("--cc=IDSET", "Submit a copy for each id, in {cc} and FLUX_JOB_CC.")
    bcc: str | None = option("--bcc=IDSET", "Like --cc, without FLUX_JOB_CC.")
    wait: bool = option("--wait", "Wait, and exit with the highest code.")
    wait_event: str | None = option("--wait-event=NAME", "Wait for this event of each job.")
    watch: bool = option("--watch", "Wait, and show the jobs' output.")
    progress: bool = option("--progress", "Show a progress bar.")
    jps: bool = option("--jps", "Show jobs per second, as the bar always does.")
    log: str | None = option("--log=FILE", "Print to FILE.")
    log_stderr: str | None = option("--log-stderr=FILE", "Print errors to FILE.")

    def awaited_event(self) -> str | None:
        """The event to wait for, if any. Of --wait and --wait-event, the last counts."""
        waits = [name for name in self.given if name in ("--wait", "--wait-event")]
        return "clean" if self.watch or waits[-1:] == ["--wait"] else self.wait_event


#: A job of a sweep, and the options as they were filled in for it.
SweepJob = tuple[Submission, BulkOptions]


class BulkSubmitter:
    """``total`` is the number of jobs, which are built only as fast as the instance takes them."""

    def __init__(self, options: BulkOptions, jobs: Iterable[SweepJob], total: int) -> None:
        self._handle = flux.Flux()
        self._quiet = options.quiet
        self._progress = progress_bar(total) if options.progress else None
        self._follower: Follower | None = None
        if event := options.awaited_event():
            from flux_cmd.submission import following

            showing = options.watch, options.label_io, options.verbose
            self._follower = following.Follower(self._handle, event, *showing)
            self._follower.on_log_end = self._stop_when_done
        self._outlets = Outlets(self._progress)
        self._unanswered: deque[OutletPair] = deque()
        self._problem: Exception | None = None
        self._requests = requests(self._submissions(jobs))
        self._in_flight = self._answered = 0
        self._refusals: set[str] = set()

    def run(self) -> int:
        """Returns the highest exit code of the jobs that were waited for, or 1 after an error."""
        for _ in range(_REQUESTS_IN_FLIGHT):
            self._send_next()
        with self._follower.explaining_the_end() if self._follower else nullcontext():
            if self._in_flight and self._progress:
                self._progress.run(self._handle, self._tally)
            elif self._in_flight:
                self._handle.reactor_run()
        if self._problem:
            raise self._problem
        return max(self._follower.exit_code if self._follower else 0, int(bool(self._refusals)))

    def _tally(self) -> tuple[int, str]:
        if self._follower:
            return self._follower.tally()
        return self._answered, f"Submitted {self._answered}"

    def _submissions(self, jobs: Iterable[SweepJob]) -> Iterator[Submission]:
        # A bad job ends the sweep, but only once the ids of those before it have been printed.
        try:
            for submission, options in jobs:
                self._unanswered.append(self._outlets.pair(options.log, options.log_stderr))
                yield submission
        except (OSError, ValueError) as error:
            self._problem = error

    def _send_next(self) -> None:
        if (payload := next(self._requests, None)) is None:
            return
        self._in_flight += 1
        outlets = [self._unanswered.popleft() for _ in payload["jobs"]]
        if not self._follower:
            reply = self._handle.rpc("job-manager.submit", payload)
            reply.then(lambda answered: self._on_answers(answered.get()["ids"], outlets))
            return
        if names := self._follower.events_needed(for_tally=bool(self._progress)):
            payload["events"] = names
        payload["hold"] = self._follower.hold.name if self._follower.hold else None
        stream = self._handle.rpc("job-manager.submit-follow", payload, flags=FLUX_RPC_STREAMING)
        stream.then(self._on_item, self._follower, outlets, [])

    def _on_item(
        self, stream: RPC, follower: "Follower", outlets: list[OutletPair], ids: list[int]
    ) -> None:
        if (item := follower.next_item(stream, ids)) is None:
            for jobid in ids:
                follower.done(jobid)
        elif "ids" in item:
            for answer, pair in zip(item["ids"], outlets, strict=True):
                if isinstance(answer, int):
                    ids.append(answer)
                    follower.add(answer, pair)
                else:
                    follower.count(exit_code=1)
            self._on_answers(item["ids"], outlets)
        else:
            for event in item["events"]:
                follower.on_event(*event)
        self._stop_when_done()

    def _on_answers(self, answers: list[Any], outlets: list[OutletPair]) -> None:
        self._in_flight -= 1
        self._answered += len(answers)
        ids = []
        for answer, pair in zip(answers, outlets, strict=True):
            if not isinstance(answer, int):
                self._refused(answer[1], pair)
            elif not self._quiet:
                ids.append((pair.stdout, str(JobID(answer))))
        for stdout, group in groupby(ids, key=lambda each: each[0]):
            stdout.say("\n".join(jobid for _, jobid in group))
        self._send_next()
        self._stop_when_done()

    def _refused(self, sentence: str, outlets: OutletPair) -> None:
        if outlets.stderr is not self._outlets.terminal.stderr:
            from flux_cmd.display.terminal import printable

            outlets.stderr.say(printable(sentence))
        if sentence not in self._refusals:
            if self._progress:
                self._progress.make_room(whole_lines=True)
            cli.warn(sentence)
        self._refusals.add(sentence)

    def _stop_when_done(self) -> None:
        if not self._in_flight and (not self._follower or self._follower.is_idle):
            self._handle.reactor_stop()
