#!/bin/sh
test_description='--retries runs a job again under the same id'
. "$(dirname "$0")/sharness.sh"
test_under_flux 3

events() { flux job eventlog "$@" | cut -d' ' -f2 | xargs; }

test_expect_success 'each attempt is logged, and only the last one finishes' '
	flux run --retries=5 sh -c "echo try \$FLUX_JOB_ATTEMPT; test \$FLUX_JOB_ATTEMPT = 2" >out &&
	prints "try 0 try 1 try 2" xargs -a out &&
	prints "submit validate depend priority alloc start retry alloc start retry alloc start finish release free clean" \
		events $(flux job last) &&
	flux job eventlog $(flux job last) | grep "retry status=256" &&
	test "$(flux job eventlog -p exec $(flux job last) | grep -c " done")" = 1 &&
	test "$(flux job eventlog -p output $(flux job last) | grep -c "eof=true")" = 2
'
test_expect_success 'the last failure is the result' '
	test_expect_code 3 flux run --retries=1 --output=log sh -c "echo \$FLUX_JOB_ATTEMPT; exit 3" &&
	prints "0 1" xargs -a log &&
	prints F flux jobs -no "{status_abbrev}" $(flux job last)
'
test_expect_success 'a later attempt sees the end of its input' '
	echo data | timeout 60 flux run --retries=1 sh -c "cat; test \$FLUX_JOB_ATTEMPT = 1" >out &&
	prints data cat out
'
test_expect_success 'a cancel or a time limit is not retried' '
	job=$(flux submit --retries=3 --wait-event=start sleep 300) &&
	flux cancel $job &&
	test_expect_code 143 flux job status $job &&
	test_expect_code 142 flux run --retries=3 -t 0.2s sleep 300 &&
	! events $job | grep retry &&
	! events $(flux job last) | grep retry
'
test_expect_success 'a job that is cancelled between attempts ends, and so do its logs' '
	job=$(flux submit --retries=1 --requires=rank:1 sh -c "flux resource drain 1; exit 1") &&
	flux job wait-event -t 60 $job retry &&
	prints SCHED flux jobs -no "{state}" $job &&
	flux cancel $job &&
	flux job wait-event -t 60 -p exec $job done &&
	flux resource undrain 1 &&
	prints 0 flux resource list -s allocated -no "{ncores}"
'
test_expect_success 'a job that loses a node runs again on the others' '
	flux resource drain 0 &&
	job=$(flux submit --retries=1 -N2 --wait-event=start sh -c "test \$FLUX_JOB_ATTEMPT = 1 || exec sleep 300") &&
	flux resource undrain 0 &&
	kill -9 $(flux exec -r 2 flux getattr broker.pid) &&
	timeout 120 flux job status $job &&
	flux job eventlog $job | grep "retry.*node failure" &&
	! events $job | grep exception
'
test_done
