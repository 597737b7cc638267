"""The events that Flux's job shell would put in the exec eventlog.

Every job has them, so they are written as text, which takes a fraction of the JSON encoder's time.
"""

from flux_common.formats.exit_status import exit_code


def started(now: float, leader: int, nnodes: int, taskmap: list[list[int]]) -> str:
    start, blocks = f'{{"timestamp":{now:.6f},"name":', str(taskmap).replace(" ", "")
    return (
        f'{start}"shell.init","context":{{"leader-rank":{leader},"size":{nnodes}}}}}\n'
        f'{start}"shell.start","context":{{"taskmap":{{"version":1,"map":{blocks}}}}}}}\n'
    )


def task_exited(now: float, task_rank: int, local_id: int, pid: int, status: int) -> str:
    return (
        f'{{"timestamp":{now:.6f},"name":"shell.task-exit","context":{{"localid":{local_id},'
        f'"rank":{task_rank},"state":"Exited","pid":{pid},"wait_status":{status},'
        f'"signaled":{status & 0x7F},"exitcode":{exit_code(status)}}}}}\n'
    )
