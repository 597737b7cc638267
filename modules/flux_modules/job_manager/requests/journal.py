"""The events of all jobs, as one stream.

``job-manager.journal {full, since}`` gives ``{jobs: [{id, events, jobspec, R}]}``. ``events`` are
``[timestamp, name, context]``. ``jobspec`` (JSON text, less the environment) comes with a
``submit`` event, and ``R`` (JSON text) with an ``alloc``. With ``full``, the past comes first, a
job at a time: all that is later than ``since``. Then comes ``{jobs: [], sentinel: true}``, once,
and from there on events as they are committed.

No two events share a timestamp, so a timestamp is a cursor. A reader that falls behind costs no
memory and misses nothing: its buffer is dropped, and it catches up from the stored eventlogs.

No job is purged while the past is being read. But a reader that merely stalls must not stop all
purging for good. So if a job with an event after the cursor is gone, the stream ends with ESTALE.
"""

import asyncio
import errno
import json
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from itertools import groupby
from typing import Any, NamedTuple

from flux_common.formats.jobspec.stored import Phase, StoredJobspec
from flux_common.module import Module, Request, stream
from flux_modules.job_manager.job import Context
from flux_modules.job_manager.ledger import Batch
from flux_modules.job_manager.lifecycle import Lifecycle
from flux_modules.job_manager.requests.purge import existing_jobs_held

MAX_BUFFERED_EVENTS = 20_000
_EVENTS_PER_ITEM = 1000
_JOBS_PER_READ = 100
_TEXT_PER_ITEM = 1 << 20

Item = dict[str, Any]


class _News(NamedTuple):
    timestamp: float
    name: str
    context: Context | None
    jobid: int
    #: The jobspec for ``submit``, and R for ``alloc``.
    text: str


class _Tail:
    """The committed events after ``cut`` that one reader has yet to get."""

    def __init__(self, cut: float) -> None:
        self.cut = cut
        self.news: deque[_News] = deque()
        self.overflowed = False
        self.ready = asyncio.Event()

    def extend(self, news: list[_News]) -> None:
        if not self.overflowed:
            self.news.extend(one for one in news if one.timestamp > self.cut)
        if len(self.news) > MAX_BUFFERED_EVENTS:
            self.overflowed = True
            self.news.clear()
        self.ready.set()


class Journal:
    def __init__(self, module: Module, jobs: Lifecycle) -> None:
        self._module = module
        self._jobs = jobs
        self._tails: dict[_Tail, None] = {}
        jobs.ledger.listeners.append(self._on_commit)

    @stream("job-manager.journal")
    async def _follow(self, request: Request) -> AsyncIterator[Item]:
        since = request.get("since", float, 0.0) if request.get("full", bool, False) else None
        sentinel_sent = False
        while True:
            tail = _Tail(self._jobs.ledger.timestamp())
            self._tails[tail] = None
            try:
                if since is not None:
                    await self._jobs.ledger.committed()
                    with existing_jobs_held(self._module):
                        async with aclosing(self._past(since, tail.cut)) as past:
                            async for item in past:
                                yield item
                since = tail.cut
                if not sentinel_sent:
                    sentinel_sent = True
                    yield {"jobs": [], "sentinel": True}
                while not tail.overflowed:
                    if not tail.news:
                        tail.ready.clear()
                        await tail.ready.wait()
                        continue
                    taken = _take(tail.news)
                    since = taken[-1].timestamp
                    yield _item(taken)
            finally:
                del self._tails[tail]

    def _on_commit(self, batch: Batch) -> None:
        if not self._tails:
            return
        news = []
        for job, entry in batch.items():
            resources = next((data for key, _, data in entry.rows if key == "R"), b"")
            texts = {"submit": job.submitted_spec.text, "alloc": resources.decode()}
            news += [_News(*event, job.id, texts.get(event[1], "")) for event in entry.events]
        news.sort(key=lambda one: one.timestamp)
        for tail in self._tails:
            tail.extend(news)

    async def _past(self, since: float, until: float) -> AsyncGenerator[Item, None]:
        if since > 0 and (horizon := await self._module.rpc("kvs.jobs-horizon")) > since:
            raise OSError(
                errno.ESTALE,
                f"the journal has a gap: jobs with events after {since:.6f} were purged;"
                f" it is whole from {horizon:.6f}",
            )
        # The active ones first, so that a job which ends meanwhile is not missed.
        found, after = set(self._jobs.active), None
        page = {"phase": Phase.INACTIVE.value}
        while rows := await self._module.rpc("kvs.jobs-page", page | {"after": after}):
            found.update(jobid for position, jobid, _ in rows if -position > since)
            after = rows[-1][:2]
            if -after[0] <= since:
                break
        ids = sorted(found)
        for start in range(0, len(ids), _JOBS_PER_READ):
            some = ids[start : start + _JOBS_PER_READ]
            records = await self._module.rpc("kvs.jobs-records", {"ids": some})
            news = deque(
                one
                for record in records["jobs"]
                for one in _stored_news(*record)
                if since < one.timestamp <= until
            )
            while news:
                yield _item(_take(news))


def _stored_news(jobid: int, log: bytes, jobspec: bytes, resources: list[bytes]) -> Iterable[_News]:
    texts = {"submit": StoredJobspec.decode(jobspec).spec, "alloc": b"".join(resources).decode()}
    for line in map(json.loads, log.splitlines()):
        name = line["name"]
        yield _News(line["timestamp"], name, line.get("context"), jobid, texts.get(name, ""))


def _take(news: deque[_News]) -> list[_News]:
    taken: list[_News] = []
    size = 0
    while news and len(taken) < _EVENTS_PER_ITEM and size < _TEXT_PER_ITEM:
        taken.append(news.popleft())
        size += len(taken[-1].text)
    return taken


def _item(news: list[_News]) -> Item:
    jobs = []
    for jobid, group in groupby(news, lambda one: one.jobid):
        job: Item = {"id": jobid, "events": []}
        for timestamp, name, context, _, text in group:
            job["events"].append((timestamp, name, context))
            if text:
                job["jobspec" if name == "submit" else "R"] = text
        jobs.append(job)
    return {"jobs": jobs}
