#!/bin/sh
test_description='the standard streams of jobs, and flux job attach'
. "$(dirname "$0")/sharness.sh"
test_under_flux 2

test_expect_success 'any bytes pass through input and output unchanged' '
	{ head -c 2000000 /dev/urandom && head -c 300000 /dev/zero && yes é | head -c 300001; } >bytes &&
	flux run cat <bytes >out && cmp bytes out &&
	flux run sh -c "cat >&2" <bytes 2>out && cmp bytes out
'
test_expect_success 'the lines of several tasks are never mixed' '
	flux run -N2 --tasks-per-node=2 --label-io sh -c "yes \$FLUX_TASK_RANK-abcdefg | head -30000" |
		sort | uniq -c | xargs >counts &&
	prints "$(for n in 0 1 2 3; do echo 30000 $n: $n-abcdefg; done | xargs)" cat counts
'
test_expect_success 'input goes to every task, or to those named' '
	echo abc | flux run -N2 -l wc -c | sort | xargs >out && prints "0: 4 1: 4" cat out &&
	echo abc | flux run -N2 -l --input=1 wc -c | sort | xargs >out && prints "0: 0 1: 4" cat out
'
test_expect_success 'input that cannot be read ends with a warning, unless it is just closed' '
	flux run cat </proc/$$/mem 2>error && grep "input ends here: Input/output" error &&
	flux run cat 0>/dev/null 2>error && test ! -s error
'
test_expect_success 'a task may close its input while more is coming' '
	yes | flux run sh -c "read line; exec <&-; echo \$line" >out && prints y cat out
'
test_expect_success 'a job that reads a file leaves our input alone' '
	echo from-file >input && echo ours >mine &&
	{ flux run --input=input cat && cat; } <mine | xargs >out && prints "from-file ours" cat out
'
test_expect_success 'each retry reads a file on our input from its start' '
	flux run --retries=1 sh -c "cat; [ \$FLUX_JOB_ATTEMPT = 1 ]" <input >out 2>error &&
	prints "from-file from-file" xargs <out && grep "job.retry .* exit code 1" error
'
test_expect_success 'each retry gets the end of a pipe' '
	echo once | flux run --retries=1 sh -c "cat; [ \$FLUX_JOB_ATTEMPT = 1 ]" >out &&
	prints once cat out
'
test_expect_success 'all nodes write to one file, with labels' '
	flux run -N2 -l --output=all sh -c "seq 50000; echo error >&2" 2>told &&
	grep "stdout redirected to all" told &&
	test "$(grep -c "^0: " all) $(grep -c "^1: " all)" = "50001 50001"
'
test_expect_success 'a template gives each task its file, and errors may go elsewhere' '
	flux run -N2 --output="out.{{taskid}}" --error="err.{{id.dec}}" sh -c "echo {{taskid}}; echo e >&2" &&
	prints 0 cat out.0 && prints 1 cat out.1 &&
	prints "e e" xargs <err.$(flux job id $(flux job last))
'
test_expect_success 'a file is truncated unless the mode is append' '
	echo old >file && flux run --output=file echo one &&
	flux run --output=file -o output.mode=append echo two && prints "one two" xargs <file
'
test_expect_success 'a file that cannot be opened or written fails the job, and is named' '
	test_expect_code 1 flux run -N2 --output=no/file true 2>error && grep "no/file" error &&
	test_expect_code 1 flux run --output=fine --error=no/file true 2>error &&
	! grep "redirected to no/file" error &&
	test_expect_code 1 flux run --input=no/file true 2>error && grep "no/file" error &&
	test_must_fail flux run --output=/dev/full echo x 2>error && grep "/dev/full.*No space" error
'
test_expect_success 'stored output stops at its limit, and the job goes on' '
	flux run -N2 -o output.limit=100k sh -c "seq 200000; echo end >&2" >out 2>error &&
	test "$(wc -c <out)" = 100000 && test "$(grep -c end error)" = 2 &&
	test "$(grep -c "stdout is truncated" error)" = 1 &&
	refused "at most 1G" flux run -o output.limit=2G true
'
test_expect_success 'unbuffered output does not wait for the end of a line' '
	id=$(flux submit --unbuffered sh -c "printf half; exec sleep 600") &&
	flux job wait-event -t 60 -p output $id data | grep half && flux cancel $id
'
test_expect_success 'a closed pipe ends attach quietly, and leaves the job' '
	id=$(flux submit -o output.limit=10M yes) &&
	flux job attach $id 2>error </dev/null | head -1 >out &&
	prints y cat out && test_must_be_empty error && flux cancel $id
'
test_expect_success 'tail shows the last whole lines, and then what follows' '
	mkfifo go &&
	{ seq 20 && printf ab; } >begun &&
	id=$(flux submit -u sh -c "cat begun go; echo c; cat go; echo later") &&
	flux job wait-event -p output $id data &&
	: >go && flux job wait-event -p output -m "data=\"c\\n\"" $id data &&
	flux job attach --tail=2 $id </dev/null | { read one && read two && : >go &&
		echo $one $two $(cat); } >out &&
	prints "20 abc later" cat out &&
	test "$(flux job attach --tail $id | wc -l)" = 10 &&
	flux job attach --tail=0 $id >out && test_must_be_empty out
'
test_expect_success 'events are shown on request, up to the one named' '
	flux job attach -E -X $id 2>events >/dev/null &&
	grep job.clean events && grep exec.done events &&
	flux job attach -E --wait-event=start $id 2>events >/dev/null &&
	grep job.start events && ! grep job.finish events
'
test_expect_success 'the status line says what a job waits for' '
	flux job attach --show-status $id 2>status >/dev/null && grep "waiting for resources" status
'
test_expect_success 'attach passes signals on' '
	mkfifo printed &&
	{ flux run sh -c "trap \"exit 9\" USR1; echo ready; while :; do sleep 0.1; done" >printed & } &&
	read ready <printed && kill -USR1 $! && test_expect_code 9 wait $!
'
test_expect_success 'a job that is cancelled while it waits makes attach fail' '
	id=$(flux submit --urgency=hold true) && flux cancel $id &&
	test_expect_code 1 flux job attach $id 2>error && grep type=cancel error
'
test_expect_success 'bad arguments of attach are refused' '
	refused "No such job" flux job attach 1234 &&
	refused "number of lines" flux job attach --tail=x 1234 &&
	refused "debug is not supported" flux job attach --debug 1234
'
test_expect_success 'the tasks that ask for a terminal get one, with an end to its input' '
	flux run -N2 -l -o pty.ranks=1 sh -c "test -t 0 && echo yes >/dev/tty || echo no" |
		tr -d "\r" | sort | xargs >out && prints "0: no 1: yes" cat out &&
	printf abc | flux run -o pty sh -c "cat >typed" && prints abc xargs <typed &&
	test "$(flux run -o pty seq 30000 </dev/null | wc -l)" = 30000
'
test_done
