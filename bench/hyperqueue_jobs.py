"""Usage: hyperqueue_jobs.py COUNT WORKERS CORES. Prints the seconds that HyperQueue takes.

It gets its best case: one job of many tasks, whose output is thrown away, and no journal.
"""

import sys
import tempfile
import time

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

count, workers, cores = map(int, sys.argv[1:])
with tempfile.TemporaryDirectory() as folder, LocalCluster(folder) as cluster:
    for _ in range(workers):
        cluster.start_worker(WorkerConfig(cores=cores))
    client = cluster.client()

    def run(tasks):
        job = Job()
        for _ in range(tasks):
            job.program(["/bin/true"], stdout=None, stderr=None)
        client.wait_for_jobs([client.submit(job)])

    run(200)
    began = time.monotonic()
    run(count)
    print(time.monotonic() - began)
