"""Jobs that run a line of shell, for tests of what happens on a node."""

import psutil
from waiting import until

import flux.job
from flux_cmd.jobs.diagnosis import describe_running


class Jobs:
    def __init__(self, instance):
        self.instance = instance
        self.handle = instance.connect()

    def submit(self, script, nodes=None, tasks=1, **attributes):
        size = {"nnodes": nodes} if nodes else {"ncores": 1}
        unit = {"per_resource_type": "node" if nodes else "core", "per_resource_count": tasks}
        spec = flux.job.JobspecV1.per_resource(["sh", "-c", script], **size, **unit)
        spec.cwd = str(self.instance.directory)
        for name, value in attributes.items():
            setattr(spec, name, str(value))
        return flux.job.submit(self.handle, spec)

    def wait(self, jobid, name, log="eventlog"):
        return flux.job.event_wait(self.handle, jobid, name, log, raiseJobException=False).context

    def pids(self, jobid):
        self.wait(jobid, "start")
        return [pid for *_, pid in self.handle.rpc("job-exec.pids", {"id": jobid}).get()["tasks"]]

    def why(self, jobid, expected):
        return until(lambda: expected in (text := describe_running(self.handle, jobid)) and text)

    def cancel(self, jobid):
        flux.job.cancel(self.handle, jobid)
        self.wait(jobid, "clean")

    def launcher(self):
        jobid = self.submit("echo $PPID")
        pid = int(self.wait(jobid, "data", "guest.output")["data"])
        self.wait(jobid, "clean")
        return psutil.Process(pid)

    def one_succeeds(self):
        return self.wait(self.submit("true"), "finish")["status"] == 0
