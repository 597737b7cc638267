#!/bin/sh
test_description='what flux job tells of a job'
. "$(dirname "$0")/sharness.sh"
test_under_flux 3

second_words() { "$@" >.lines && cut -d" " -f2 .lines | xargs; }

test_expect_success 'there is no last job at first' '
	refused "history is empty" flux job last
'
test_expect_success 'a job logs its ten events in order' '
	good=$(flux submit --wait true) &&
	prints "submit validate depend priority alloc start finish release free clean" \
		second_words flux job eventlog $good &&
	grep "^[0-9]*\.[0-9]\{6\} release ranks=\"all\" final=true$" .lines
'
test_expect_success 'an eventlog comes as JSON, and with other kinds of time' '
	flux job eventlog -f json $good >json && flux job info $good eventlog >stored &&
	jq -c . stored >expected && prints "$(cat expected)" jq -c . json &&
	flux job eventlog -T offset $good | grep "^0.000000 submit " &&
	flux job eventlog -H $good | grep "^\[[A-Z][a-z][a-z][0-9][0-9] ..:..\] submit " &&
	refused "invalid time format" flux job eventlog -T sundial $good
'
test_expect_success 'the other logs are reached by --path' '
	flux job eventlog -p exec $good | grep " shell.start taskmap=" &&
	refused "eventlog path nope not found" flux job eventlog -p nope $good &&
	refused "job 123 not found" flux job eventlog 123
'
test_expect_success 'wait-event times out, and fails when the job ends without the event' '
	held=$(flux submit --urgency=hold true) &&
	refused "timeout on event .start." flux job wait-event -t 0.05 $held start &&
	flux job raise -s 5 -t note $held one &&
	flux job raise -s 5 -t note $held two &&
	{ flux job eventlog --follow $held >followed & } &&
	flux cancel $held && wait &&
	prints "submit validate depend priority exception exception exception clean" \
		second_words cat followed &&
	refused "never received" flux job wait-event $held start &&
	refused "never received" flux job wait-event -p exec $held shell.start
'
test_expect_success 'wait-event counts, and matches contexts' '
	flux job wait-event -c2 $held exception | grep "note=\"two\"" &&
	flux job wait-event -m type=cancel -m severity=0 $held exception | grep cancel &&
	refused "never received" flux job wait-event -m status=1 $good finish &&
	prints "submit validate" second_words flux job wait-event -qv $good depend
'
test_expect_success 'status is the largest exit code' '
	bad=$(flux submit sh -c "exit 3") && killed=$(flux submit sh -c "kill -9 \$\$") &&
	test_expect_code 137 flux job status $good $killed $bad &&
	test_expect_code 1 flux job status $held &&
	test_expect_code 42 flux job status -e 42 -v $held $bad $good 2>err &&
	prints "flux-job: $held: exception type=cancel
flux-job: $bad: exited with exit code 3" cat err &&
	flux job status --json $good | jq -e ".waitstatus == 0 and .result == 1" &&
	refused "123: No such job" flux job status 123
'
test_expect_success 'last counts and slices' '
	prints $killed flux job last &&
	prints "$killed
$bad" flux job last 2 &&
	prints "$good
$bad" flux job last "[::-2]" &&
	refused "neither a count nor a slice" flux job last "[1]"
'
test_expect_success 'info gives the present jobspec, or the one that was submitted' '
	job=$(flux submit --urgency=hold -t 1m true) && flux update $job duration=2m &&
	flux job info $job jobspec | jq -e ".attributes.system.duration == 120" &&
	flux job info --original $job jobspec | jq -e ".attributes.system.duration == 60" &&
	refused "R: key not found" flux job info $job R &&
	flux job info $good R | jq -e ".execution.R_lite | length == 1"
'
test_expect_success 'ids convert between their forms' '
	prints 6731191091817518 flux job id ƒuZZybuNNy &&
	prints 0017.e9fb.8df1.6c2e flux job id --to=dothex 0x17e9fb8df16c2e &&
	printf "\357\273\2771\r\n\r\n58\r\n" | prints "ƒ2
ƒ21" flux job id -t f58 &&
	prints job-57 flux job namespace fz &&
	refused "words is not supported" flux job id --to=words 1
'
test_expect_success 'ids are ASCII without a UTF-8 locale, and accepted back' '
	plain=$(LC_ALL=C flux job last "[-1:]") && test "ƒ${plain#f}" = $good &&
	flux job status $plain
'
test_expect_success 'hostpids waits for the tasks, and names them' '
	job=$(flux submit --urgency=hold -N3 -n3 sleep 300) &&
	refused timeout flux job hostpids -t 0.05 $job &&
	{ flux job hostpids $job >pids & } && flux job urgency $job default && wait &&
	prints "sleep sleep sleep" sh -c "sed \"s/[^,]*://g; s/,/\n/g\" pids |
		xargs -I{} cat /proc/{}/comm | xargs" &&
	prints "$(cut -d, -f2- pids | tr , "\n")" flux job hostpids -r 1-2 -d "\n" $job &&
	flux cancel $job && flux job wait-event -q $job clean &&
	refused "is inactive" flux job hostpids $job
'
test_expect_success 'taskmap answers questions about a job' '
	job=$(flux submit -N2 --tasks-per-node=2 --taskmap=cyclic true) &&
	prints "[[0,2,1,2]]" flux job taskmap $job &&
	prints "1,3" flux job taskmap --taskids=1 $job &&
	prints "$(hostname): 0,2
$(hostname): 1,3" flux job taskmap --to=hosts $job &&
	refused "no task 4" flux job taskmap --nodeid=4 $job &&
	refused "No taskmap" flux job taskmap $held
'
test_expect_success 'taskmap converts between forms' '
	prints "[[0,6,1,2],[4,2,1,2]]" flux job taskmap "0,6;1,7;2,8;3,9;4,10,12,14;5,11,13,15" &&
	prints "0-1;2" flux job taskmap --to=raw "(vector,(0,1,2),(1,1,1))" &&
	prints "(vector,(0,2,1),(0,2,1))" flux job taskmap --to=pmi "[[0,2,1,2]]" &&
	refused "nor a task map" flux job taskmap "0;2" &&
	refused "nor a task map" flux job taskmap "[[0,99999999,99999999,1]]"
'
test_expect_success 'the raw listings print a job to a line' '
	flux job list -a -c 3 >three && prints 3 jq -s length three &&
	flux job list-inactive | jq -se "length > 3 and all(.state == 64)" &&
	job=$(flux submit sleep 0.3) &&
	flux job list-ids -W inactive $job | jq -e .success
'
test_done
