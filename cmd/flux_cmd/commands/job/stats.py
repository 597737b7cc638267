import flux
from flux_common.formats.eventlog import compact_json


def main() -> None:
    """Print, as JSON, how many jobs are in each state, in all and by queue.

    Example: flux job stats | jq .job_states.run
    """
    print(compact_json(flux.Flux().rpc("job-list.job-stats", {}).get()))
