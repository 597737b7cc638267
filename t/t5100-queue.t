#!/bin/sh
test_description='queues, their limits, and flux queue'
. "$(dirname "$0")/sharness.sh"

test_under_flux 3 --test-hosts='n[0-2]'

state() { flux jobs -no '{state}' "$1"; }

test_expect_success 'a stopped queue takes jobs and starts none' '
	prints "Scheduling is stopped: lunch" flux queue stop -m lunch &&
	id=$(flux submit true) &&
	prints "1 jobs" flux queue idle &&
	flux job why $id | grep "the queue is stopped: lunch" &&
	refused "drain: timeout" flux queue drain -t 10ms &&
	flux queue start --quiet &&
	flux queue drain &&
	prints INACTIVE state $id
'
test_expect_success 'a disabled queue refuses jobs, with the reason' '
	flux queue disable -m "back at two" &&
	refused "job submission is disabled: back at two" flux submit true &&
	prints "Job submission is enabled" flux queue enable
'
test_expect_success 'named queues are stopped at first' '
	flux config load <<-EOF &&
		[resource]
		noverify = true
		config = [
			{ hosts = "n[0-2]", cores = "0-3" },
			{ hosts = "n[0-1]", properties = ["batch"] },
			{ hosts = "n2", properties = ["debug"] },
		]
		[policy]
		jobspec.defaults.system = { queue = "batch", duration = "20m" }
		limits = { duration = "8h", job-size.max.ncores = 6 }
		[queues.batch]
		requires = ["batch"]
		[queues.debug]
		requires = ["debug"]
		policy.limits = { duration = "30m", job-size.min.ncores = 2 }
	EOF
	flux module reload resource &&
	refused "Specify queues or use --all" flux queue start &&
	flux queue start debug &&
	flux queue list >actual &&
	cat >expected <<-EOF &&
	QUEUE    EN ST TDEFAULT   TLIMIT     NNODES     NCORES      NGPUS
	batch*    ✔  ✗      20m       8h        0-2        0-6        0-0
	debug     ✔  ✔      20m      30m        0-1        2-4        0-0
	EOF
	test_cmp expected actual &&
	prints "debug n2" flux resource list -q debug -s all -no "{queue} {nodelist}"
'
test_expect_success 'a job gets the defaults, and waits only for its own queue' '
	id=$(flux submit true) &&
	flux run -q debug -n2 true &&
	prints "SCHED batch 1200.0" flux jobs -no "{state} {queue} {duration}" $id &&
	flux queue start --all &&
	flux job status $id
'
test_expect_success 'limits and unknown queues refuse a job' '
	refused "duration (1h) exceeds policy limit of 30m for queue debug" \
		flux submit -q debug -n2 -t 1h true &&
	refused "ncores (7) exceeds policy limit of 6" flux submit -n7 true &&
	refused "ncores (1) is under policy limit of 2" flux submit -q debug true &&
	refused "queue batch has 2" flux submit -N3 true &&
	refused "not a valid queue: use one of batch, debug" flux submit -q fast true
'
test_expect_success 'a full queue does not hold up one on other nodes' '
	flux submit --cc=1-2 -N2 sleep 300 &&
	flux run -q debug -N1 -n2 flux getattr rank >ranks &&
	test "$(sort -u ranks)" = 2 &&
	flux cancel --all
'
test_expect_success 'jobs of a queue that is gone wait for it to come back' '
	flux queue stop debug &&
	id=$(flux submit -q debug -n2 true) &&
	flux config get >config.json &&
	flux config unset queues.debug &&
	flux job why $id | grep "no longer configured" &&
	flux config load config.json &&
	flux queue start debug &&
	flux job status $id
'
test_expect_success 'a bad configuration is refused whole' '
	echo "queues.a.requires = 3" >bad.toml &&
	refused "queues.a.requires must be a list" flux config load bad.toml &&
	prints 28800 flux exec -r 2 flux config get -t fsd-integer policy.limits.duration
'
test_expect_success 'a change to any table is checked, and a misspelt table is pointed out once' '
	refused "exec.kill-timeout is .soon." flux config set --type=string exec.kill-timeout soon &&
	test_must_fail flux config get exec.kill-timeout &&
	flux config set --type=string polcy.limits.duration 1h 2>warning &&
	grep "did you mean .policy." warning &&
	flux config set polcy.limits.duration 2h 2>warning && test_must_be_empty warning
'
test_done
