"""An ensemble that keeps a fixed number of jobs in the instance, and adds one as one ends.

Usage: flux start python sliding_window.py [JOBS] [WINDOW]
"""

import sys

import flux
import flux.job

jobs = int(sys.argv[1]) if len(sys.argv) > 1 else 100
window = int(sys.argv[2]) if len(sys.argv) > 2 else 8
handle = flux.Flux()
submitted = succeeded = 0

for finished in range(jobs):
    while submitted < min(finished + window, jobs):
        jobspec = flux.job.JobspecV1.from_command(["echo", f"sample {submitted}"])
        flux.job.submit(handle, jobspec, waitable=True)
        submitted += 1
    jobid, success, problem = flux.job.wait(handle)
    if success:
        succeeded += 1
    else:
        print(f"{jobid}: {problem.decode()}", file=sys.stderr)

print(f"{succeeded} of {jobs} jobs succeeded")
