"""What users do while things go wrong. An error is a fair answer; all that is told is recorded."""

import asyncio
import json
import signal
from contextlib import suppress
from dataclasses import dataclass, field

from flux import constants
from flux.job import JobspecV1
from flux.job._submission import Submission, requests, split
from flux_common.formats.jobspec.stored import job_key
from flux_common.protocol.kvs import Change
from simulator.tasks import Script

LOGS = ("eventlog", "guest.exec.eventlog", "guest.output")
APPENDED_KEY = "sim.appended"


@dataclass(eq=False)
class Watch:
    key: str
    seen: bytes = b""
    ended: bool = False

    def take(self, response):
        self.seen += b"".join(change[2] for change in response["changes"])


@dataclass(eq=False)
class Job:
    name: str
    script: Script
    nodes: int = 1
    tasks_per_node: int = 1
    retries: int = 0
    requeue: bool = False
    time_limit: float = 0
    #: A scheme of RFC 26, and the job that it names.
    dependency: tuple[str, "Job"] | None = None
    waitable: bool = False
    #: Whether its output goes, with labels, to one file for all its nodes and not to the KVS.
    to_file: bool = False
    #: None until the submission is acknowledged.
    id: int | None = None
    signalled: bool = False
    #: Given a time limit after its submission.
    limited: bool = False
    #: Whether a fault was planted in the handling of this job.
    cursed: bool = False
    cancel_sent: bool = False
    cancel_acknowledged: bool = False
    watches: list[Watch] = field(default_factory=list, repr=False)
    #: The events that came back with the submission, if it asked for them.
    followed: list[str] = field(default_factory=list)
    followed_to_end: bool = False
    #: What ``job-manager.wait`` said.
    succeeded: bool | None = None

    @property
    def ntasks(self):
        return self.nodes * self.tasks_per_node

    def submission(self):
        jobspec = JobspecV1.from_command([self.name], self.ntasks, num_nodes=self.nodes)
        system = jobspec.jobspec["attributes"]["system"] = {"duration": self.time_limit}
        system["environment"] = {"SHARED": "by all jobs"}
        if self.to_file:
            stdout = {"type": "file", "path": self.name, "label": True}
            system["shell"] = {"options": {"output": {"stdout": stdout}}}
        if self.retries:
            system["retries"] = self.retries
        if self.requeue:
            system["requeue"] = True
        if self.dependency:
            scheme, parent = self.dependency
            system["dependencies"] = [{"scheme": scheme, "value": str(parent.id)}]
        flags = constants.FLUX_JOB_WAITABLE if self.waitable else 0
        return next(requests([Submission(*split(jobspec), {}, flags=flags)]))


class Users:
    def __init__(self, scenario):
        self.jobs = []
        self.appends_sent = 0
        self.appends_acknowledged = []
        #: For each allocation, a subscriber on every rank.
        self.subscribers = []
        #: Tasks that end by themselves, and tasks that end with a job.
        self.errands = []
        self.waits = []
        self._scenario = scenario
        self._world = scenario.world

    def begin(self):
        world = self._world
        errands = [self._job] * world.random.randint(2, 7) + [self._commit, self._ping, self._talk]
        administrator = self._scenario.administrator
        self.subscribe()
        for errand in errands + administrator.errands():
            self._start(self.errands, errand, after=self._some_time())
        if world.chance(0.3):
            self._start([], administrator.read_journal, after=self._some_time())

    def subscribe(self):
        ranks = self._scenario.allocation.alive()
        self.subscribers.append([self._scenario.connect(rank, "sim.") for rank in ranks])

    def add(self, job):
        self.jobs.append(job)
        self._scenario.scripts[job.name] = job.script
        return job

    async def submit(self, job, client):
        self._acknowledge(job, await client.rpc("job-manager.submit", job.submission()))

    async def watch(self, job, log, client):
        watch = Watch(log)
        job.watches.append(watch)
        request = {"key": f"{job_key(job.id)}.{log}", "watch": True, "waitcreate": True}
        await client.stream("kvs.read", request, watch.take)
        watch.ended = True

    async def cancel(self, job, jobid, client):
        job.cancel_sent = True
        self._world.note(f"a user cancels {job.name}")
        await client.rpc("job-manager.raise", {"id": jobid, "type": "cancel", "severity": 0})
        job.cancel_acknowledged = True

    def _start(self, tasks, errand, *args, after=0.0):
        async def run():
            await asyncio.sleep(after)
            with suppress(OSError):
                await errand(*args, self._scenario.connect())

        tasks.append(self._scenario.loop.create_task(run()))

    def _some_time(self):
        return self._world.span(1e-4, 8)

    def _invent(self):
        world, shape = self._world, self._scenario.allocation.shape
        pick = world.random.choice
        script = Script(
            seconds=world.span(1e-3, shape.timeout * 1.5 if world.chance(0.1) else 5),
            lines=pick([0, 1, 2, 5]),
            failures=pick([0, 0, 0, 1, 2]),
            ignores_sigterm=world.chance(0.15),
        )
        job = Job(f"job{len(self.jobs)}", script, retries=pick([0, 0, 1, 2]))
        job.nodes = pick([1, 1, world.random.randint(1, shape.size), shape.size])
        job.tasks_per_node = world.random.randint(1, shape.cores)
        job.time_limit = self._some_time() if world.chance(0.1) else 0
        job.waitable = world.chance(0.3)
        script.saves = world.chance(0.15)
        script.puts = pick([0, 0, 0, 0, 10])
        job.to_file = world.chance(0.2)
        job.requeue = world.chance(0.3)
        parents = [parent for parent in self.jobs if parent.id]
        if parents and world.chance(0.3):
            job.dependency = (pick(["afterany", "afterok", "afternotok", "after"]), pick(parents))
        return self.add(job)

    async def _job(self, client):
        job = self._invent()
        if self._world.chance(0.3):
            answered = asyncio.Event()
            self.waits.append(self._scenario.loop.create_task(self._follow(job, client, answered)))
            await answered.wait()
        else:
            await self.submit(job, client)
        if not job.id:
            return
        for log in LOGS:
            if self._world.chance(0.5):
                self._start(self.waits, self.watch, job, log, after=self._some_time())
        if job.waitable:
            self._start(self.waits, self._wait, job)
        if self._world.chance(0.3):
            self._start(self.waits, self._meddle, job, after=self._some_time())
        if self._world.chance(0.2):
            self._start(self.errands, self.cancel, job, job.id, after=self._some_time())

    def _acknowledge(self, job, reply):
        if isinstance(answer := reply["ids"][0], int):
            job.id = answer
        self._world.note(f"the submission of {job.name} is answered: {answer}")

    async def _follow(self, job, client, answered):
        def take(item):
            if "ids" in item:
                self._acknowledge(job, item)
                answered.set()
            job.followed += [event[2] for event in item.get("events", ())]

        with suppress(OSError):
            await client.stream("job-manager.submit-follow", job.submission(), take)
            job.followed_to_end = True
        answered.set()

    async def _wait(self, job, client):
        job.succeeded = (await client.rpc("job-manager.wait", {"id": job.id}))["success"]

    async def _meddle(self, job, client):
        topic, details = self._world.random.choice(
            [
                ("job-manager.urgency", {"urgency": self._world.random.randint(1, 31)}),
                ("job-exec.input", {"data": b"text"}),
                ("job-exec.pids", {}),
                ("job-exec.inspect", {}),
                ("job-manager.kill", {"signum": int(signal.SIGINT)}),
                ("job-manager.update", {"updates": {"attributes.system.duration": 3}}),
                ("job-list.list-id", {"attrs": ["state"], "state": constants.FLUX_JOB_STATE_RUN}),
            ]
        )
        job.signalled |= topic == "job-manager.kill"
        job.limited |= topic == "job-manager.update"
        await client.rpc(topic, {"id": job.id, **details}, 0)

    async def _commit(self, client):
        for _ in range(3):
            self.appends_sent = number = self.appends_sent + 1
            change = (APPENDED_KEY, Change.APPEND.value, f"{number}\n".encode())
            await client.rpc("kvs.commit", {"changes": [change]})
            self.appends_acknowledged.append(number)
            await asyncio.sleep(self._some_time())

    async def _ping(self, client):
        for _ in range(3):
            rank = self._world.random.randrange(self._scenario.allocation.shape.size)
            with suppress(OSError):
                if (answer := await client.rpc("broker.ping", None, rank))["rank"] != rank:
                    self._world.fail("a request reaches its rank", f"{rank}, not {answer}")
            await asyncio.sleep(self._some_time())

    async def _talk(self, _):
        for number in range(4):
            client = self._world.random.choice(self.subscribers[-1])
            with suppress(OSError):
                await client.rpc("event.publish", {"topic": "sim.event", "payload": number}, 0)
            await asyncio.sleep(self._some_time() / 4)


def parse_log(data):
    return [{"context": {}} | json.loads(line) for line in data.splitlines()]
