"""An empty value, as an unset shell variable gives, never chooses every job."""

import pytest


@pytest.fixture(scope="module")
def held(instance):
    return instance.flux("submit", "--urgency=hold", "--job-name=precious", "true")


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (["pkill", "--queue=", "precious"], ""),
        (["pkill", "--filter=", "precious"], "Invalid filter"),
        (["cancel", "--states="], "Invalid state"),
        (["job", "raiseall", "--force", "--states=", "cancel"], "Invalid state"),
        (["exec", "--jobid=", "true"], "not a job id"),
        (["submit", "--flags=", "true"], "Unknown flag"),
        (["submit", "--time-limit=", "true"], "neither minutes nor a duration"),
        (["resource", "list", "--states="], "Invalid resource state"),
    ],
)
def test_an_empty_name_chooses_nothing(instance, held, command, complaint):
    result = instance.run("flux", *command)
    assert result.returncode == 1 and complaint in result.stderr
    assert instance.flux("jobs", "-no", "{state}", held) == "SCHED"


def test_the_anonymous_queue_has_the_empty_name(instance):
    assert instance.flux("queue", "status", "") == instance.flux("queue", "status")


def test_the_unknown_task_map_is_converted_but_places_no_job(instance):
    assert instance.flux("job", "taskmap", '{"version":1,"map":[]}') == "[]"
    assert instance.flux("job", "taskmap", "--to=pmi", "[]") == ""
    result = instance.run("flux", "submit", "--taskmap=manual:[]", "true")
    assert result.returncode == 1 and "no tasks" in result.stderr
