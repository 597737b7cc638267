#!/bin/sh
test_description='matching, order, backfill, and flux job why'
. "$(dirname "$0")/sharness.sh"

test_under_flux 4 --test-hosts='n[0-3]'

# These jobs are simulated, and run until they are canceled.
submit() { flux submit --setattr=exec.test.run_duration=1h "$@" true; }
started() { submit --wait-event=alloc "$@"; }
why() { flux job why "$1" >why && cat why && grep -q "$2" why; }
clear_out() { flux cancel --all --quiet && flux queue drain; }

test_expect_success 'the machine is described' '
	flux config load <<-EOF &&
		[resource]
		noverify = true
		config = [
			{ hosts = "n[0-3]", cores = "0-3", memory = "8G" },
			{ hosts = "n[2-3]", gpus = "0-1", properties = ["ssd"] },
		]
	EOF
	flux module reload resource
'
test_expect_success 'constraints and GPUs choose the nodes' '
	prints 3 flux run --requires="ssd and not host:n2" flux getattr rank &&
	id=$(started -N2 --requires="rank:0 or (ssd -rank:3)") &&
	prints "n[0,2]" flux hostlist $id &&
	id=$(started -g2) &&
	test "$(flux job info $id R | flux R decode --short)" = "rank3/core0,gpu[0-1]" &&
	why $(submit -g1) "needs 1 free GPU, and can get none" &&
	clear_out
'
test_expect_success 'what can never fit is refused, with the reason' '
	refused "needs 5 nodes, and the instance has 4" flux submit -N5 true &&
	refused "no node in the instance matches .hdd." flux submit --requires=hdd true &&
	refused "needs 3 GPUs on one node" flux submit -g3 true
'
test_expect_success 'memory is scheduled for each task' '
	started -n4 --mem=5G &&
	why $(submit --mem=4G) "4G of free memory on one node, and can get at most 3G" &&
	clear_out
'
test_expect_success 'a later job starts early only if it ends in time' '
	running=$(started -N3 -t 30m) &&
	first=$(submit -N4) &&
	long=$(submit -N1 -t 1h) &&
	why $first "first in line, and should start by .* (in [23][0-9.]*m)" &&
	why $long "could delay job $first.* number 2 of 2" &&
	short=$(started -N1 -t 5m)
'
test_expect_success 'and also from behind more shapes than one pass tries' '
	flux cancel $short && flux queue stop &&
	submit --cc=1-1200 -t 1h --requires=-host:x{cc} >shapes &&
	short=$(submit -N1 -t 5m) && flux queue start &&
	flux job wait-event $short alloc && flux cancel $(cat shapes)
'
test_expect_success 'the scheduler is replaced under running jobs' '
	flux module remove -f sched-simple &&
	flux queue status | grep "Scheduler is offline" &&
	why $first "no scheduler is loaded" &&
	prints "4 Nodes, 16 Cores, 4 GPUs" flux resource info -s allocated &&
	flux cancel $short &&
	impossible=$(submit -N9) &&
	flux module load sched-simple &&
	flux job wait-event $impossible exception | grep "needs 9 nodes" &&
	why $long "could delay job $first" &&
	flux cancel $running &&
	flux job wait-event $first alloc
'
test_expect_success 'urgency orders the line, and a held job is not in it' '
	held=$(submit -N4 --urgency=hold) &&
	urgent=$(submit -N4 --urgency=expedite) &&
	why $held "is held" &&
	why $long "number 2 of 2" &&
	flux cancel $first &&
	flux job wait-event $urgent alloc &&
	why $urgent "is running on n\[0-3\]" &&
	why $first "was canceled" &&
	why $(submit --dependency=afterok:$held) "job $held to succeed" &&
	why $(submit --begin-time=+1h) "its begin time" &&
	clear_out
'
test_expect_success 'a job that waits for a drained node blocks nobody' '
	flux resource drain n1 no fan &&
	wide=$(submit -N4) &&
	why $wide "n1, rank 1, is drained (no fan)" &&
	flux run -N3 true &&
	flux resource undrain n1 &&
	flux job wait-event $wide alloc &&
	clear_out
'
test_expect_success 'strict order is a setting' '
	flux config set --type=string policy.scheduler.queue-policy fcfs &&
	started -N3 -t 30m &&
	first=$(submit -N4) &&
	short=$(submit -t 1m) &&
	why $short "behind job $first, in strict" &&
	flux config unset policy &&
	flux job wait-event $short alloc &&
	clear_out
'
test_done
