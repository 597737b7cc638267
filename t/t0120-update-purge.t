#!/bin/sh
test_description='changing an active job, and purging inactive ones'
. "$(dirname "$0")/sharness.sh"
test_under_flux 1

duration() { flux jobs -no '{duration}' "$1"; }

test_expect_success 'the time limit of a pending job is set and moved' '
	job=$(flux submit --urgency=hold true) &&
	refused "no time limit" flux update $job duration=+1m &&
	flux queue disable -m closed && flux update $job duration=1m && flux queue enable &&
	prints "{\"attributes.system.duration\": 120.0}" flux update -n $job duration=+1m &&
	flux update -v $job duration=+2m 2>err &&
	prints "flux-update: INFO: updated attributes.system.duration to 180.0" cat err &&
	flux module reload job-manager &&
	prints 180.0 duration $job &&
	refused "no time" flux update $job duration=-1h &&
	refused "not a duration" flux update $job duration=soon &&
	refused "not supported" flux update $job duration=5m name=other &&
	prints 180.0 duration $job &&
	flux cancel $job &&
	refused "inactive" flux update $job duration=5m
'
test_expect_success 'a running job gets less time' '
	job=$(flux submit -t 1h --wait-event=start sleep 300) &&
	refused "in the past" flux update $job duration=0.001s &&
	refused "pending" flux update $job queue=other &&
	flux update $job duration=inf &&
	flux job info $job R | jq -e ".execution.expiration == 0" &&
	refused "R has been updated" flux job info --base $job R &&
	flux update $job duration=$(flux jobs -no "{runtime}" $job | awk "{ print \$1 + 4 }")s &&
	flux job wait-event -t 60 -m type=timeout $job exception
'
test_expect_success 'purge only counts until it is forced' '
	flux queue drain &&
	flux submit --cc=1-8 --wait --quiet echo hello &&
	prints "use --force to purge 7 of 10 inactive jobs" flux job purge --num-limit=3 &&
	prints "use --force to purge 0 of 10 inactive jobs" flux job purge --age-limit=1h &&
	prints "use --force to purge 10 of 10 inactive jobs" flux job purge --age-limit=0 --num-limit=3 &&
	flux jobs -a -no "{id}" >before &&
	prints "purged 7 inactive jobs, 3 remaining" flux job purge -f --num-limit=3 &&
	prints "$(head -n 3 before)" flux jobs -a -no "{id}"
'
test_expect_success 'a job is purged by its id, unless it is active' '
	job=$(flux job last) &&
	held=$(flux submit --urgency=hold true) &&
	refused "active" flux job purge -f $job $held &&
	prints hello flux job attach $job &&
	prints "purged 1 inactive jobs, 2 remaining" flux job purge -f $job &&
	refused "not found" flux job purge -f $job &&
	test_must_fail flux job eventlog $job &&
	test_must_fail flux kvs ls $(flux job id --to=kvs $job)
'
test_expect_success 'the settings purge by themselves' '
	for setting in "inactive-num-limit = 0" "inactive-age-limit = \"0\""; do
		echo | flux config load &&
		job=$(flux submit --wait true) &&
		printf "[job-manager]\n$setting\n" | flux config load &&
		timeout 60 sh -c "while flux job eventlog $job >/dev/null; do :; done" &&
		prints "$held" flux jobs -a -no "{id}" || return 1
	done
'
test_done
