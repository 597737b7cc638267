"""What a launcher is told, and what it tells. A frame is a list of these, in order.

Each names a launch by a serial number. Orders:

    ("environment", slot, text)   keep this base environment; the sender chooses the slots
    ("start", serial, Launch)
    ("signal", serial, number)
    ("terminate", serial, number) signal, and give up a launch that is not done; SIGKILL also
                                  gives up on output that something else still holds open
    ("input", serial, data, end, ranks or None)
    ("credit", serial, size)      that much reported output has been stored or passed on
    ("write", serial, rank, stream, data)   another node's output, for a file on this one
    ("others-done", serial)       no more writes will come
    ("barrier", serial, values)   every task is in the PMI barrier; None fails it
    ("mute", serial, stream)      the KVS takes no more of it
    ("resize", serial, rows, columns)
    ("ping", serial)              answered by "pong" if any task has yet to exit
    ("inspect", serial)
    ("abandon", serial)           forget tasks that will not die
    ("read", serial, path)        before "start": answered by "read", or by "exception"

Reports:

    ("started", serial, pids)     also when the launch failed, with the pids so far
    ("output", serial, lines)     RFC 24 events; or one data event, its stream and its data's size
    ("relay", serial, stream, data)
    ("written", serial, rank, size)
    ("took", serial)              there is room for more input; one for each "input"
    ("barrier", serial, values)
    ("exited", serial, task rank, local id, pid, wait status)   the first task, and first failure
    ("deserted", serial, task rank, wait status)   the first to exit with PMI unfinalized
    ("signalled", serial)         the launcher got SIGTERM, and so the running tasks probably did
    ("cut_short", serial)         "terminate" came before all the tasks had exited
    ("pong", serial)
    ("inspected", serial, state)  see ``inspection``
    ("read", serial, text)
    ("exception", serial, note, exit code)
    ("finished", serial, exit code)   always the last; a job adds its CPU seconds and peak bytes
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flux_common.formats.jobspec.program import Program, decode_program

ENTRY = "flux_launcher.main"

#: Credit is returned once this much is owed, so that small jobs need none.
CREDIT_STEP = 64 << 10

#: What the tasks of a job on several nodes may put between two PMI barriers.
MAX_PMI_EXCHANGE = 16 << 20
PMI_TOO_MUCH = (
    f"the tasks put more than the limit of {MAX_PMI_EXCHANGE >> 20} MiB for a PMI barrier"
)


def pmi_size(values: dict[str, str]) -> int:
    return sum(len(f"{key} {value} ".encode()) for key, value in values.items())


class Launch(NamedTuple):
    program: Program
    #: The slot of the base environment, or None.
    environment: int | None
    overrides: dict[str, str | None]
    #: None for a bare command: it gets nothing of a job's setting, and its output is relayed.
    jobid: int | None = None
    node: int = 0
    nnodes: int = 1
    ntasks: int = 1
    task_ranks: Sequence[int] = (0,)
    #: Bit sets.
    cores: int = 0
    gpus: int = 0
    #: The RFC 34 blocks.
    taskmap: Sequence[list[int]] = ()
    #: None for a job that is never retried.
    attempt: int | None = None

    @classmethod
    def from_wire(cls, values: list[Any]) -> "Launch":
        return cls(decode_program(values[0]), *values[1:])

    def to_wire(self, program_data: bytes) -> tuple[Any, ...]:
        return (program_data, *self[1:])
