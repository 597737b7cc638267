"""Submit, watch and control jobs."""

from typing import TYPE_CHECKING

from flux._lazy import lazy_attributes

if TYPE_CHECKING:
    from flux.job._id import JobID as JobID
    from flux.job._jobspec import JobspecV1 as JobspecV1
else:
    __getattr__, __dir__ = lazy_attributes(
        globals(),
        {
            "_control": "cancel cancel_async job_raise job_raise_async kill kill_async",
            "_id": "JobID",
            "_jobspec": "JobspecV1",
            "_submit": "submit submit_async submit_get_id",
            "_wait": "wait wait_async wait_get_status",
            "event": "EventLogEvent JobException event_wait event_watch event_watch_async",
        },
    )
