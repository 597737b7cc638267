"""What ``flux batch`` and ``flux alloc`` add to the options of a job that is an instance."""

import os
import shutil
import sys
from typing import Any

from flux.job import JobspecV1
from flux.job._building.nesting import NestOptions
from flux.job._submission import Submission
from flux_cmd.submission.options import SendingOptions


class InstanceOptions(NestOptions, SendingOptions):
    def submission(self, jobspec: JobspecV1) -> Submission:
        path = str(jobspec.environment.get("PATH") or "")
        if os.path.basename(sys.argv[0]) == "flux" and not shutil.which("flux", path=path):
            # The job's environment would not find the broker.
            jobspec.tasks[0]["command"][0] = os.path.abspath(sys.argv[0])
        return super().submission(jobspec)

    def _configuration(self) -> dict[str, Any]:
        from flux_broker.services.config_check import check_config

        table = super()._configuration()
        check_config(table)  # Refuse it now, and not after the job has waited in the queue.
        return table
