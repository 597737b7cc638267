#!/bin/sh
test_description='canceling, signalling and waiting for jobs'
. "$(dirname "$0")/sharness.sh"
test_under_flux 1

says() {
	expected=$1
	shift
	"$@" 2>.said && prints "$expected" cat .said
}
ready() { flux job wait-event -q -p output -m stream=stdout $1 data; }

test_expect_success 'cancel needs either ids or a selection' '
	refused "No target jobs" flux cancel &&
	refused "Do not specify" flux cancel --all 1 &&
	refused "Invalid state inactive" flux cancel --states=inactive &&
	says "flux-cancel: Matched 0 jobs" flux cancel --all
'
test_expect_success 'cancel ends the descendants of a task' '
	job=$(flux submit sh -c "sleep 300 & echo \$! >child; echo; wait") && ready $job &&
	flux cancel $job && flux job wait-event -q $job clean && is_gone $(cat child)
'
test_expect_success 'one id that fails does not spare the others' '
	held=$(flux submit --urgency=hold true) &&
	refused "$job: job is inactive" flux cancel $job $held &&
	prints CA flux jobs -no "{status_abbrev}" $held
'
test_expect_success 'a selection cancels by state, and a dry run only counts' '
	busy=$(flux submit sleep 300) && flux job wait-event -q $busy start &&
	flux submit --cc=1-3 --urgency=hold --quiet true &&
	says "flux-cancel: Would cancel 4 jobs" flux cancel -n --user=all &&
	says "flux-cancel: Matched 0 jobs" flux cancel --user=$(($(id -u) + 1)) &&
	says "flux-cancel: Canceled 3 jobs (0 errors)" flux cancel -S pending &&
	prints "$busy R" flux jobs -no "{id.f58} {status_abbrev}"
'
test_expect_success 'canceling a blocked job leaves nothing pending' '
	flux cancel $(flux submit -N1 --exclusive true) &&
	prints $busy flux jobs -no "{id.f58}"
'
test_expect_success 'flux job cancel works too' '
	flux job cancel $busy && test_expect_code 143 flux job status $busy
'
test_expect_success 'kill sends the signal that is named' '
	job=$(flux submit sh -c "trap \"exit 9\" USR1; echo; while :; do sleep 0.05; done") &&
	ready $job && refused "not a signal" flux job kill -s NOPE $job &&
	flux job kill -s usr1 $job && test_expect_code 9 flux job status $job &&
	refused "kill $job: job is inactive" flux job kill $job
'
test_expect_success 'killall acts only when forced' '
	job=$(flux submit sh -c "echo; exec sleep 300") && ready $job &&
	says "flux-job: Command matched 1 jobs (-f to confirm)" flux job killall -s KILL &&
	says "flux-job: Hangup 1 jobs (0 errors)" flux job killall -f -s 1 &&
	test_expect_code 129 flux job status $job
'
test_expect_success 'raise tells ids from the words of a message' '
	held=$(flux submit --urgency=hold true) &&
	flux job raise -s 3 -t slow $held -- for 2 days &&
	prints "S slow 3 for 2 days" flux jobs -n $held \
		-o "{status_abbrev} {exception.type} {exception.severity} {exception.note}" &&
	refused "Do not set note" flux job raise -m one $held two
'
test_expect_success 'urgency tells what it was' '
	says "old urgency: job held" flux job urgency -v $held 0 &&
	refused "not from 0 to 31" flux job urgency $held 32 &&
	refused "$job: job is inactive" flux job urgency $job 3
'
test_expect_success 'raiseall only logs, unless it is fatal' '
	says "flux-job: Raised exception on 1 jobs (0 errors)" flux job raiseall -f notice &&
	says "flux-job: Command matched 1 jobs (-f to confirm)" flux job raiseall -s 0 full &&
	flux job raiseall -f -s 0 full no room &&
	prints "Exception: type=full note=no room" flux jobs -no "{inactive_reason}" $held
'
test_expect_success 'submit takes a jobspec as an editor saves it' '
	{ printf "\357\273\277" && flux submit --dry-run false | jq . | sed "s/\$/\r/"; } >saved.json &&
	job=$(flux job submit --flags=waitable --urgency=20 saved.json) &&
	prints 20 flux jobs -no "{urgency}" $job &&
	echo "{" | refused "not valid JSON" flux job submit &&
	refused "missing.json: No such file" flux job submit missing.json &&
	refused "signed is not supported" flux job submit -f signed saved.json
'
test_expect_success 'a result is collected once' '
	test_expect_code 1 flux job wait >out 2>err &&
	prints $job cat out && prints "flux-job: task(s) exited with exit code 1" cat err &&
	test_expect_code 2 flux job wait $job &&
	test_expect_code 2 flux job wait
'
test_expect_success 'wait --all fails if any job did' '
	flux submit --flags=waitable --cc=0-2 sh -c "exit {cc}" >ids &&
	test_expect_code 1 flux job wait --all -v 2>err &&
	grep -x "$(head -1 ids): job completed successfully" err && test $(wc -l <err) = 3 &&
	flux job wait --all
'
test_done
