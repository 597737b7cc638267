"""PSI/J runs a job, and lists and cancels another."""

from pathlib import Path

from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1

executor = JobExecutor.get_instance("flux")
one_core = ResourceSpecV1(process_count=1, cpu_cores_per_process=1)
output = Path("psij.out").absolute()
quick = Job(
    JobSpec(executable="/bin/echo", arguments=["42"], stdout_path=output, resources=one_core)
)
slow = Job(JobSpec(executable="/bin/sleep", arguments=["600"], resources=one_core))
executor.submit(quick)
executor.submit(slow)
slow.wait(target_states=[JobState.ACTIVE])
assert executor.list()
slow.cancel()
print(quick.wait().state, output.read_text().strip(), slow.wait().state)
