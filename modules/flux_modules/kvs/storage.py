"""Hands work to the storage thread, a batch at a time.

All the writes that are waiting share one transaction. Reads run after it has committed, so
nobody sees what might yet be lost, and a read sees every write that was asked for before it.

The trip to the thread and back costs more than a small commit that never syncs. So the loop makes
one itself when the state is temporary and the thread has nothing to do.
"""

import asyncio
import errno
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from flux._module import Module, Stage
from flux_modules.kvs.database import Database
from flux_modules.kvs.job_index import JobIndex
from flux_modules.kvs.names import Names
from flux_modules.kvs.tree import Tree

T = TypeVar("T")


class _Operation(NamedTuple):
    run: Callable[[], Any]
    on_result: Callable[[Any], None]
    on_error: Callable[[OSError], None]
    frees: bool = False
    small: bool = False


def _ignore(_: object) -> None:
    pass


def _attempt(operation: _Operation) -> Any:
    try:
        return operation.run()
    except OSError as error:
        return error


class Storage:
    database: Database
    tree: Tree
    jobs: JobIndex
    names: Names

    def __init__(self, module: Module) -> None:
        self.transactions = 0
        self._module = module
        self._worker = module.host.machine.start_worker("storage")
        self._writes: list[_Operation] = []
        self._reads: list[_Operation] = []
        self._busy = False
        self._opened = False
        self._syncs = True

    async def open(self, directory: str, temporary: bool) -> None:
        def open_files() -> None:
            self.database = Database(directory, temporary)
            self._opened = True
            self.tree = Tree(self.database)
            self.jobs = JobIndex(self.database)
            self.names = Names(self.database, self.tree)

        await self.read(open_files)
        self._syncs = not temporary

    async def close(self) -> None:
        try:
            if self._opened:
                await self.read(self.database.close)
        finally:
            self._worker.close()

    def write(
        self,
        run: Callable[[], T],
        on_result: Callable[[T], None],
        on_error: Callable[[OSError], None],
        frees: bool = False,
        small: bool = False,
    ) -> None:
        """``run`` may be repeated. ``frees`` marks a deletion, which must work on a full disk."""
        self._writes.append(_Operation(run, on_result, on_error, frees, small))
        self._module.later(self._submit, Stage.OUTPUT)

    def read(self, run: Callable[[], T]) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = self._module.host.loop.create_future()
        self._reads.append(
            _Operation(
                run,
                lambda result: None if future.done() else future.set_result(result),
                lambda error: None if future.done() else future.set_exception(error),
            )
        )
        self._module.later(self._submit, Stage.OUTPUT)
        return future

    def _submit(self) -> None:
        if self._busy or not (self._writes or self._reads):
            return
        writes, reads, self._writes, self._reads = self._writes, self._reads, [], []
        self._busy = True
        self.transactions += bool(writes)
        operations = writes + reads
        if len(operations) == 1 and operations[0].small and not self._syncs:
            self._finish(operations, self._run_writes(writes))
            return
        self._worker.submit(
            partial(self._run, writes, reads),
            partial(self._finish, operations),
            lambda error: self._finish(operations, [OSError(repr(error))] * len(operations)),
        )

    def _run(self, writes: list[_Operation], reads: list[_Operation]) -> list[Any]:
        results = self._run_writes(writes) if writes else []
        for read in reads:
            try:
                results.append(_attempt(read))
            except Exception as error:  # The writes before it are committed, and must be told so.
                results.append(self.database.error(error))
        return results

    def _run_writes(self, writes: list[_Operation]) -> list[Any]:
        try:
            results = self._transact(writes)
        except OSError:
            # One by one, so that a large commit does not take the small ones down with it.
            results = [self._write_alone(write) for write in writes]
        if any(write.frees for write in writes):
            self._give_space_back()
        return results

    def _transact(self, writes: list[_Operation]) -> list[Any]:
        try:
            with self.database.transaction():
                return [_attempt(write) for write in writes]
        except Exception as error:
            self.tree.reload()
            problem = self.database.error(error)
            self.tree.short_of_space |= problem.errno == errno.ENOSPC
            raise problem from None

    def _write_alone(self, write: _Operation) -> Any:
        # The log may be all that has filled up, and then a checkpoint lets it start again.
        self.database.make_room(use_reserve=write.frees)
        try:
            return self._transact([write])[0]
        except OSError as error:
            return error

    def _give_space_back(self) -> None:
        if self.tree.short_of_space:
            self._write_alone(_Operation(partial(self.tree.prune, 0, 0), _ignore, _ignore, True))
            self.tree.short_of_space = False
        self.database.shrink()

    def _finish(self, operations: list[_Operation], results: list[Any]) -> None:
        self._busy = False
        if self._writes or self._reads:
            self._module.later(self._submit, Stage.OUTPUT)
        for operation, result in zip(operations, results, strict=True):
            (operation.on_error if isinstance(result, OSError) else operation.on_result)(result)
