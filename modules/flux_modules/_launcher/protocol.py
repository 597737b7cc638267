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

Reports:

    ("started", serial, pids)     also when the launch failed, with the pids so far
    ("output", serial, lines)     RFC 24 events
    ("relay", serial, stream, data)
    ("written", serial, rank, size)
    ("took", serial)              there is room for more input; one for each "input"
    ("barrier", serial, values)
    ("exited", serial, task rank, local id, pid, wait status)   the first task, and first failure
    ("exception", serial, note, exit code)
    ("finished", serial, exit code)   always the last
"""

from typing import Any, NamedTuple

from flux._jobs.program import Program, decode_program

ENTRY = "flux_modules._launcher.main"

#: Credit is returned once this much is owed, so that small jobs need none.
CREDIT_STEP = 64 << 10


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
    task_ranks: tuple[int, ...] = (0,)
    #: Bit sets.
    cores: int = 0
    gpus: int = 0
    #: The RFC 34 blocks.
    taskmap: tuple[list[int], ...] = ()

    @classmethod
    def from_wire(cls, values: list[Any]) -> "Launch":
        return cls(decode_program(values[0]), *values[1:])

    def to_wire(self, program_data: bytes) -> tuple[Any, ...]:
        return (program_data, *self[1:])
