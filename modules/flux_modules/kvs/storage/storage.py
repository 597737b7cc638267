"""Hands work to the storage thread, a batch at a time.

The writes of a batch share one transaction. Its reads run after that has committed, so nobody
sees what might yet be lost.

Most work waits in one line and keeps its order, so that a read sees every write that was asked
for before it. A batch takes only so much from that line. What is left is the backlog, by which
the router holds senders back. Work that goes *ahead* skips the line, and is all in the next batch.

The trip to the thread and back costs more than a small commit that never syncs. So the loop makes
one itself when the state is temporary and the thread has nothing to do.
"""

import asyncio
import sqlite3
import syslog
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

from flux_common.errors import describe
from flux_common.module import Host, Module, Stage
from flux_modules.kvs.storage.database import Database, own_fault
from flux_modules.kvs.storage.reserve import NO_ROOM, Need

T = TypeVar("T")

#: What a request adds to the backlog besides its data. This is more than the memory that it
#: takes, since the backlog also stands for the time that the next request must wait.
REQUEST_BYTES = 16 << 10
_BATCH_BYTES = 2 << 20
# The directory that each broker has had open. This outlasts the module, which may be reloaded.
_directory_of: WeakKeyDictionary[Host, str] = WeakKeyDictionary()


class History(Protocol):
    """The owner of the rows that are kept only for watchers, and may be dropped to make room."""

    def reload(self) -> None: ...

    def prune(self, keep_rows: int, keep_bytes: int) -> None: ...


class Operation(NamedTuple):
    #: Runs on the storage thread. A write runs again if its transaction fails.
    run: Callable[[], Any]
    on_result: Callable[[Any], None]
    on_error: Callable[[OSError], None]
    #: Asked only when room is short.
    need: Callable[[], Need] = lambda: Need.DATA
    size: int = 0
    #: Whether it deletes, so that there may be room to give back.
    frees: bool = False
    #: Whether it is quick enough to run on the loop.
    small: bool = False
    writes: bool = True


def deletion(
    run: Callable[[], T], on_result: Callable[[T], None], on_error: Callable[[OSError], None]
) -> Operation:
    return Operation(run, on_result, on_error, lambda: Need.DELETION, frees=True)


def _result_or_error(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except OSError as error:
        return error


def _lacks_room(result: Any) -> bool:
    return isinstance(result, OSError) and result.errno in NO_ROOM


class Storage:
    database: Database
    #: Must be set before the first write.
    history: History

    def __init__(self, module: Module) -> None:
        self.transactions = 0
        #: In bytes, with ``REQUEST_BYTES`` for each request.
        self.backlog = 0
        self._module = module
        self._worker = module.host.machine.start_worker("storage")
        self._writes_ahead: list[Operation] = []
        self._reads_ahead: list[Operation] = []
        self._line: deque[Operation] = deque()
        self._busy = False
        self._opened = False
        self._logged_full = False

    async def open(self, directory: str, temporary: bool) -> None:
        reopening = _directory_of.get(self._module.host) == directory

        def open_files() -> None:
            self.database = Database(directory, temporary, reopening)
            self._opened = True
            if self._module.host.served:
                self.database.sync_every_commit()

        await self.read(open_files)
        _directory_of[self._module.host] = directory

    async def close(self) -> None:
        try:
            if self._opened:
                await self.read(self.database.close)
        finally:
            self._worker.close()

    def write_ahead(self, write: Operation) -> None:
        self._writes_ahead.append(write)
        self._module.later(self._submit, Stage.OUTPUT)

    def read(self, run: Callable[[], T], ahead: bool = False) -> "asyncio.Future[T]":
        """A read that goes ``ahead`` may miss the writes that wait in line."""
        future: asyncio.Future[T] = self._module.host.loop.create_future()
        read = Operation(
            run,
            lambda result: None if future.done() else future.set_result(result),
            lambda error: None if future.done() else future.set_exception(error),
            writes=False,
        )
        if ahead:
            self._reads_ahead.append(read)
            self._add_backlog(REQUEST_BYTES)
            self._module.later(self._submit, Stage.OUTPUT)
        else:
            self.enqueue(read)
        return future

    def enqueue(self, operation: Operation) -> None:
        self._line.append(operation)
        self._add_backlog(operation.size + REQUEST_BYTES)
        self._module.later(self._submit, Stage.OUTPUT)

    def _add_backlog(self, size: int) -> None:
        self.backlog += size
        self._module.note_backlog(self.backlog)

    def _submit(self) -> None:
        if self._busy or not (self._writes_ahead or self._reads_ahead or self._line):
            return
        writes, reads = self._writes_ahead, self._reads_ahead
        self._writes_ahead, self._reads_ahead = [], []
        taken, of_reads = 0, len(reads) * REQUEST_BYTES
        while self._line and taken < _BATCH_BYTES:
            operation = self._line.popleft()
            taken += operation.size + REQUEST_BYTES
            (writes if operation.writes else reads).append(operation)
        self._busy = True
        self.transactions += bool(writes)
        operations = [*writes, *reads]
        finish = partial(self._finish, operations, taken + of_reads)
        if len(writes) == 1 and writes[0].small and not reads and self.database.temporary:
            finish(self._run(writes, reads))
        else:
            self._worker.submit(
                partial(self._run, writes, reads),
                finish,
                lambda error: finish([own_fault(error)] * len(operations)),
            )

    def _finish(self, operations: list[Operation], cost: int, results: list[Any]) -> None:
        self._busy = False
        if self._writes_ahead or self._reads_ahead or self._line:
            self._module.later(self._submit, Stage.OUTPUT)
        if cost:
            self._add_backlog(-cost)
        if self._opened and bool(self.database.full) != self._logged_full:
            self._log_room()
        faults = []
        for operation, result in zip(operations, results, strict=True):
            try:
                (operation.on_error if isinstance(result, OSError) else operation.on_result)(result)
            except Exception as fault:  # The others are owed their answers first.
                faults.append(fault)
        if faults:
            raise faults[0]

    def _log_room(self) -> None:
        self._logged_full = not self._logged_full
        if self._logged_full:
            effect = "jobs' output is dropped, and commits are refused"
            self._module.log(syslog.LOG_ERR, f"{effect}: {describe(self.database.no_room())}")
        else:
            self._module.log(syslog.LOG_NOTICE, "the disk has room again")

    # On the storage thread

    def _run(self, writes: list[Operation], reads: list[Operation]) -> list[Any]:
        results = self._run_writes(writes) if writes else []
        for read in reads:
            try:
                results.append(_result_or_error(read.run))
            except Exception as error:  # The writes before it are committed, and must be told so.
                results.append(self.database.error(error) if self._opened else own_fault(error))
        return results

    def _run_writes(self, writes: list[Operation]) -> list[Any]:
        database = self.database
        if error := _result_or_error(database.check_in_place):
            return [error] * len(writes)
        if database.full:
            database.look_for_room()
        try:
            results = self._transact(writes)
        except OSError:
            # One by one, so that a large or a bad write does not take the others down with it.
            results = [self._write_alone(write) for write in writes]
        if any(write.frees for write in writes):
            self._give_space_back()
        return results

    def _transact(self, writes: list[Operation]) -> list[Any]:
        database, size = self.database, sum([write.size for write in writes])
        if database.full:
            self.database.short_of_space = True
        elif size > database.reserve.size // 4 and not database.reserve.refill(spare=2 * size):
            # It might fit in the log, but the reserve could not then see it into the file.
            raise database.no_room()
        try:
            with database.transaction():
                return [
                    database.no_room()
                    if database.full and write.need() is Need.DATA
                    else _result_or_error(write.run)
                    for write in writes
                ]
        except Exception as error:
            with suppress(sqlite3.Error):  # The file is damaged, as ``error`` says already.
                self.history.reload()
            problem = database.error(error)
            self.database.short_of_space |= _lacks_room(problem)
            raise problem from None

    def _try(self, write: Operation) -> Any:
        return _result_or_error(lambda: self._transact([write])[0])

    def _write_alone(self, write: Operation) -> Any:
        """If it lacks room, empty the log, and then borrow what it may of the reserve."""
        database = self.database
        if not _lacks_room(result := self._try(write)):
            return result
        if database.full and write.need() is Need.DATA:
            return result
        # The log may be all that has filled up.
        database.empty_log()
        if not _lacks_room(result := self._try(write)) or (need := write.need()) is Need.DATA:
            return result
        database.note_full()
        while _lacks_room(result := self._try(write)) and database.borrow(need):
            pass
        return result

    def _give_space_back(self) -> None:
        if self.database.short_of_space:
            prune = partial(self.history.prune, 0, 0)
            self._write_alone(deletion(prune, lambda _: None, lambda _: None))
            self.database.short_of_space = False
        self.database.shrink()
