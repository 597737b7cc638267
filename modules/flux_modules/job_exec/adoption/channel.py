"""Rank 0's channel to a node of a served instance, which first takes the node's launches over.

A *mark* is stored with each commit of the node's output. It is the number of the last batch whose
output is in the KVS, so the next leader knows which of the batches that come again to skip.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from flux_common.module import Module
from flux_common.protocol.adoption import (
    AGENT_REPORTS,
    AgentReport,
    Forget,
    Handover,
    RelayedWrite,
    TakeOver,
)
from flux_common.protocol.execution import Cause
from flux_common.protocol.launcher import OutputEvents, Relay
from flux_common.protocol.messages import decoded
from flux_modules.job_exec.channel import Channel
from flux_modules.job_exec.recorder import Recorder

# The position of a Relay is its batch's number, with this many bits for its place in the batch.
_PLACE_BITS = 32


def output_mark(rank: int) -> str:
    return f"output.{rank}"


def stale_output_marks(marks: Iterable[str], present: set[int]) -> list[str]:
    wanted = set(map(output_mark, present))
    return [name for name in marks if name.startswith("output.") and name not in wanted]


class AdoptingChannel(Channel):
    """``launches`` gives, for each run that has a share of this node, whether it was adopted."""

    def __init__(
        self,
        module: Module,
        rank: int,
        on_reports: Callable[[int, Iterable[AgentReport]], None],
        on_failure: Callable[[int, str, Cause], None],
        recorder: Recorder,
        launches: Callable[[], dict[int, bool]],
    ) -> None:
        self._recorder = recorder
        self._launches = launches
        self._has_taken_over = self._closed = False
        # Rank 0's own launches end with it, and its next life numbers its batches anew.
        self._output_stored = recorder.marks.get(output_mark(rank), 0) if rank else 0
        self._committed = self._position = 0
        #: By launch, the positions of the relayed output that the other node has yet to take.
        self._relayed: dict[int, deque[int]] = {}
        super().__init__(module, rank, on_reports, on_failure)

    def attach(self) -> None:
        if self._has_taken_over:
            super().attach()
        else:
            self._module.later(self._take_over)  # By then all the adopted runs are known.
        self._closed = False

    def close(self) -> None:
        super().close()
        self._closed = True

    def _take_over(self) -> None:
        if self._closed or self._has_taken_over:
            return
        super().close()
        self._attaches += 1
        launches = self._launches()
        adopted = [serial for serial, is_adopted in launches.items() if is_adopted]
        take_over = TakeOver(self.session, self._attaches, list(launches), adopted)
        self._tag = self._module.call(
            "job-exec.take-over", take_over, self._on_handover, self._on_end, self._rank
        )

    def _on_handover(self, payload: Any) -> None:
        handover = decoded(Handover, payload)
        self._has_taken_over = True
        self._committed = self._sequence.received = handover.forgotten
        self.attach()
        self._on_reports(self._rank, map(AGENT_REPORTS.unpack, handover.reports))

    def _take(self, number: int, reports: Iterable[AgentReport]) -> None:
        self._position = number << _PLACE_BITS
        self._on_reports(self._rank, self._without_stored_output(number, reports))
        self._recorder.when_stored(partial(setattr, self, "_committed", number))

    def _without_stored_output(
        self, number: int, reports: Iterable[AgentReport]
    ) -> Iterator[AgentReport]:
        for report in reports:
            if isinstance(report, Relay):
                self._position += 1
            elif isinstance(report, OutputEvents) and number <= self._output_stored:
                report = report._replace(lines=b"")  # It still counts towards the limit.
            elif isinstance(report, OutputEvents):
                self._recorder.mark(output_mark(self._rank), number)
            yield report

    def relay(self, report: Relay, target: Channel) -> None:
        serial, stream, data = report
        self._relayed.setdefault(serial, deque()).append(self._position)
        target.order(RelayedWrite(serial, self._position, self._rank, stream, data))

    def relayed(self, serial: int, position: float) -> None:
        positions = self._relayed.get(serial, deque())
        while positions and positions[0] <= position:
            positions.popleft()
        if not positions:
            self._relayed.pop(serial, None)

    def forget(self, serial: int) -> None:
        self._relayed.pop(serial, None)
        self.order(Forget(serial), urgent=False)

    def _stored(self) -> int:
        """The node keeps a batch until its relayed output has reached the other node, too."""
        firsts = (positions[0] >> _PLACE_BITS for positions in self._relayed.values())
        return min(self._committed, min(firsts, default=self._committed + 1) - 1)
