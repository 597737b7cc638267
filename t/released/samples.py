"""One object of each kind that a program can get from `flux` and pickle.

Add samples freely, but change none: the pickles of each release are compared with these.
"""

from flux import brokermod, job, kvs, message, resource, uri
from flux.hostlist import Hostlist
from flux.idset import IDset
from flux.job import info, journal, output

R = {
    "version": 1,
    "execution": {
        "R_lite": [{"rank": "0-1", "children": {"core": "0-3", "gpu": "0"}}],
        "nodelist": ["node[0-1]"],
        "properties": {"big": "1"},
        "starttime": 5.0,
        "expiration": 65.0,
    },
}
LISTED = {
    "id": 1234567,
    "name": "hostname",
    "state": 64,
    "result": 2,
    "waitstatus": 256,
    "t_run": 5.0,
    "t_cleanup": 7.5,
    "dependencies": ["singleton"],
    "annotations": {"user": {"colour": "red"}},
    "exception_occurred": True,
    "exception_type": "exec",
}


def event(name, **context):
    return job.EventLogEvent({"timestamp": 1.5, "name": name, "context": context})


def samples():
    jobspec = job.JobspecV1.from_command(["echo", "é"], 4, num_nodes=2, environment={"A": "1"})
    listed, resources = job.JobInfo(LISTED), resource.ResourceSet(R)
    exception = event("exception", type="cancel", severity=0, note="why")
    drain = {"1": {"timestamp": 2.0, "reason": "a fan"}}
    status = resource.ResourceStatus({"R": R, "online": "0-1", "drain": drain}, IDset("0"))
    streams = {"count": {"stdout": 1, "stderr": 1}, "encoding": {"stdout": "", "stderr": ""}}
    return {
        "JobspecV1": jobspec,
        "Jobspec": job.Jobspec(**jobspec.jobspec),
        "JobID": job.JobID(1234567),
        "JobID from text": job.JobID("f7Kzc"),
        "JobWaitResult": job.JobWaitResult(job.JobID(7), False, b"it failed"),
        "JobInfo": listed,
        "AnnotationsInfo": listed.annotations,
        "ExceptionInfo": listed.exception,
        "InfoList": info.InfoList(["singleton"]),
        "EventLogEvent": event("submit", urgency=16),
        "JobException": job.JobException(exception),
        "JournalEvent": journal.JournalEvent(7, event("alloc"), R=R),
        "OutputEvent": output.OutputEvent(event("data", rank="0-1", stream="stdout", data="hi\n")),
        "LogEvent": output.LogEvent(event("log", level=3, message="oh")),
        "OutputHeaderEvent": output.OutputHeaderEvent(event("header", version=1, **streams)),
        "RedirectEvent": output.RedirectEvent(event("redirect", rank="0", stream="out", path="a")),
        "JobExceptionEvent": output.JobExceptionEvent(exception),
        "Taskset": output.Taskset("1-2"),
        "JobOutput": output.JobOutput("out", "err", "log"),
        "IDset": IDset("0-3,7"),
        "Hostlist": Hostlist("node[01-03],login"),
        "ResourceSet": resources,
        "SchedResourceList": resource.SchedResourceList(
            {"all": R, "down": resources.copy_ranks(1)}
        ),
        "ResourceStatus": status,
        "DrainInfo": status.get_drain_info(1),
        "KVSChange": kvs.KVSChange(3, b"[1]"),
        "Message": message.Message.from_event_encode("topic", {"a": 1}),
        "JobURI": uri.JobURI("ssh://node0/tmp/flux/local-0"),
        # Process pools pickle functions and classes, by the name of their module.
        "functions": [
            getattr(module, name)
            for module, names in (
                (job, "submit wait result cancel kill job_raise timeleft id_parse job_kvs"),
                (kvs, "get put commit watch namespace_list"),
                (brokermod, "request_handler"),
            )
            for name in names.split()
        ],
        "classes": [job.FluxExecutor, job.FluxExecutorFuture, job.SubmitFuture, kvs.KVSDir],
    }
