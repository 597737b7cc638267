"""Jobs from Python: one at a time, and through FluxExecutor."""

import statistics
import time

from harness import inside, is_inside, report

# Each part runs for about this long, so that a slow Flux is not given a fast one's work.
SECONDS = 5


def one_at_a_time():
    handle = flux.Flux()
    jobspec = flux.job.JobspecV1.from_command(["/bin/true"])

    def round_trip():
        began = time.monotonic()
        assert flux.job.wait(handle, flux.job.submit(handle, jobspec, waitable=True)).success
        return time.monotonic() - began

    latency = statistics.median(round_trip() for _ in range(100))
    report("Submit and wait for one job, from Python", latency * 1000, "ms")

    began, count = time.monotonic(), 0
    while count < 10_000 and time.monotonic() - began < SECONDS:
        flux.job.submit(handle, jobspec, urgency=0)
        count += 1
    report("Submit held jobs one at a time, from Python", count / (time.monotonic() - began), "/s")


def executor_rate(count):
    events = []
    began = time.monotonic()
    with flux.job.FluxExecutor() as executor:
        futures = []
        for number in range(count):
            jobspec = flux.job.JobspecV1.from_command(["/bin/true", str(number)])
            futures.append(executor.submit(jobspec))
            for name in ("start", "finish", "clean"):
                futures[-1].add_event_callback(name, lambda _, event: events.append(event.name))
    rate = count / (time.monotonic() - began)
    assert all(future.result() == 0 for future in futures) and len(events) == 3 * count
    return rate


def through_executor():
    count = max(int(executor_rate(200) * SECONDS), 200)
    report("FluxExecutor with event callbacks, ten brokers", executor_rate(count), "jobs/s")


if is_inside():
    import flux
    import flux.job

    (through_executor if flux.Flux().attr_get("size") == "10" else one_at_a_time)()
else:
    inside(__file__)
    inside(__file__, "-s10")
