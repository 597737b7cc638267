"""Submit, watch and control jobs.

Read ``_submit.py`` first, then ``_wait.py``. A name is imported from its file when it is first
used, so a new one goes in both lists below: the first is for type checkers.
"""

import sys
from typing import TYPE_CHECKING

from flux._lazy import lazy_attributes

if TYPE_CHECKING:
    from flux.job._control import cancel as cancel
    from flux.job._control import cancel_async as cancel_async
    from flux.job._control import job_raise as job_raise
    from flux.job._control import job_raise_async as job_raise_async
    from flux.job._control import kill as kill
    from flux.job._control import kill_async as kill_async
    from flux.job._id import JobID as JobID
    from flux.job._id import id_encode as id_encode
    from flux.job._id import id_parse as id_parse
    from flux.job._jobspec import JobspecV1 as JobspecV1
    from flux.job._jobspec import validate_jobspec as validate_jobspec
    from flux.job._jobspec_base import Jobspec as Jobspec
    from flux.job._submit import SubmitFuture as SubmitFuture
    from flux.job._submit import submit as submit
    from flux.job._submit import submit_async as submit_async
    from flux.job._submit import submit_get_id as submit_get_id
    from flux.job._wait import JobResultFuture as JobResultFuture
    from flux.job._wait import JobWaitFuture as JobWaitFuture
    from flux.job._wait import JobWaitResult as JobWaitResult
    from flux.job._wait import result as result
    from flux.job._wait import result_async as result_async
    from flux.job._wait import wait as wait
    from flux.job._wait import wait_async as wait_async
    from flux.job._wait import wait_get_status as wait_get_status
    from flux.job.event import MAIN_EVENTS as MAIN_EVENTS
    from flux.job.event import EventLogEvent as EventLogEvent
    from flux.job.event import JobEventWatchFuture as JobEventWatchFuture
    from flux.job.event import JobException as JobException
    from flux.job.event import event_wait as event_wait
    from flux.job.event import event_watch as event_watch
    from flux.job.event import event_watch_async as event_watch_async
    from flux.job.executor import FluxExecutor as FluxExecutor
    from flux.job.executor import FluxExecutorFuture as FluxExecutorFuture
    from flux.job.info import JobInfo as JobInfo
    from flux.job.journal import JournalConsumer as JournalConsumer
    from flux.job.kvs import job_kvs as job_kvs
    from flux.job.kvs import job_kvs_guest as job_kvs_guest
    from flux.job.kvslookup import JobKVSLookup as JobKVSLookup
    from flux.job.kvslookup import job_info_lookup as job_info_lookup
    from flux.job.kvslookup import job_kvs_lookup as job_kvs_lookup
    from flux.job.kvslookup import timeleft as timeleft
    from flux.job.list import JobList as JobList
    from flux.job.list import get_job as get_job
    from flux.job.list import job_list as job_list
    from flux.job.list import job_list_id as job_list_id
    from flux.job.list import job_list_inactive as job_list_inactive
    from flux.job.output import job_output as job_output
    from flux.job.output import output_event_watch as output_event_watch
    from flux.job.output import output_event_watch_async as output_event_watch_async
    from flux.job.output import output_watch as output_watch
    from flux.job.output import output_watch_async as output_watch_async
    from flux.job.output import output_watch_lines as output_watch_lines
    from flux.job.output import output_watch_lines_async as output_watch_lines_async
    from flux.job.stats import JobStats as JobStats
else:
    __getattr__, __dir__ = lazy_attributes(
        globals(),
        {
            "_control": "cancel cancel_async job_raise job_raise_async kill kill_async",
            "_id": "JobID id_encode id_parse",
            "_jobspec": "JobspecV1 validate_jobspec",
            "_jobspec_base": "Jobspec",
            "_submit": "SubmitFuture submit submit_async submit_get_id",
            "_wait": "JobResultFuture JobWaitFuture JobWaitResult result result_async wait "
            "wait_async wait_get_status",
            "event": "MAIN_EVENTS EventLogEvent JobEventWatchFuture JobException "
            "event_wait event_watch event_watch_async",
            "executor": "FluxExecutor FluxExecutorFuture",
            "info": "JobInfo",
            "journal": "JournalConsumer",
            "kvs": "job_kvs job_kvs_guest",
            "kvslookup": "JobKVSLookup job_info_lookup job_kvs_lookup timeleft",
            "list": "JobList get_job job_list job_list_id job_list_inactive",
            "output": "job_output output_event_watch output_event_watch_async output_watch "
            "output_watch_async output_watch_lines output_watch_lines_async",
            "stats": "JobStats",
        },
    )

# In flux-core these are modules too, as in `from flux.job.JobID import JobID`. Real modules of
# these names would replace the classes and functions here, so the package stands in for them.
# It also stands in for `_timeleft`, which pickles of release 0.1 name.
for _name in ("JobID", "Jobspec", "kill", "submit", "timeleft", "wait", "_timeleft"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
