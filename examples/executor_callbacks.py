"""Run jobs through FluxExecutor, and hear when each starts and ends.

Usage: flux start python executor_callbacks.py
"""

import concurrent.futures

from flux.job import FluxExecutor, JobspecV1


def report(future, event):
    print(f"job {future.number}: {event.name}\n", end="")


with FluxExecutor() as executor:
    futures = []
    for number in range(3):
        future = executor.submit(JobspecV1.from_command(["sh", "-c", f"exit {number}"]))
        future.number = number
        future.add_event_callback("start", report).add_event_callback("finish", report)
        futures.append(future)
    concurrent.futures.wait(futures)

print("exit codes:", [future.result() for future in futures])
