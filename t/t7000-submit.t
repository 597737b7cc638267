#!/bin/sh
test_description='flux submit, run, bulksubmit and watch'
. "$(dirname "$0")/sharness.sh"
test_under_flux 2

sorted() { "$@" >.unsorted && sort .unsorted | xargs -d '\n'; }

test_expect_success 'options after the command belong to the command' '
	prints "-n 3 --help" flux run printf "%s %s %s\n" -n 3 --help
'
test_expect_success 'copies are numbered, and --bcc keeps that out of the environment' '
	prints "1:1:x1 2:2:x2 3:3:x3" sorted flux submit --cc=1-3 --watch --quiet --env=A=x{cc} \
		sh -c "echo {cc}:\$FLUX_JOB_CC:\$A" &&
	prints "4: 5:" sorted flux submit --bcc=4-5 --watch --quiet sh -c "echo {cc}:\$FLUX_JOB_CC"
'
test_expect_success 'more copies than fit in one request all run, and are printed in order' '
	flux submit --cc=1-1500 --wait --setattr=exec.test.run_duration=0.001s true >ids &&
	flux job id <ids >numbers && sort -cnu numbers && test $(wc -l <numbers) = 1500
'
test_expect_success 'waiting gives the highest exit code' '
	test_expect_code 5 flux submit --cc=0,3,5 --wait sh -c "exit {cc}" &&
	test_expect_code 143 flux submit --wait sh -c "kill \$\$" &&
	test_expect_code 127 flux submit --wait /nonexistent
'
test_expect_success 'only the last attempt of a retried job counts' '
	flux submit --retries=1 --watch --quiet sh -c "test -e tried || { >tried; exit 1; }; echo ok" >out &&
	prints ok cat out
'
test_expect_success 'impossible jobs are refused once, and do not stall the next one' '
	refused unsatisfiable flux submit --cc=1-10 -N5 --wait true &&
	prints ran flux run echo ran
'
test_expect_success 'a bad copy ends a sweep, after the ids of those before it' '
	test_must_fail flux bulksubmit -n{} true ::: 1 1 many 1 >ids 2>error &&
	test $(wc -l <ids) = 2 && grep "many" error
'
test_expect_success '--wait-event returns while the job runs' '
	for event in start exec.shell.init; do
		job=$(flux submit --wait-event=$event sleep 300) &&
		prints RUN flux jobs -no {state} $job && flux cancel $job || return 1
	done
'
test_expect_success '--log takes ids and output, in a file for each job if asked' '
	(ulimit -n 32 && flux submit --cc=1-40 --watch --log=log.{cc} --log-stderr=errors \
		sh -c "echo out{cc}; echo err >&2" >terminal 2>&1) &&
	test_must_be_empty terminal && test $(grep -c ^err$ errors) = 40 &&
	prints out17 flux job attach $(head -1 log.17) && prints out17 tail -n+2 log.17
'
test_expect_success 'bulksubmit may give each input its own copies' '
	prints "a1 a2 b5" sorted flux bulksubmit --watch --quiet --cc={1} echo {0}{cc} ::: a b :::+ 1-2 5
'
test_expect_success 'an input of bulksubmit stays text' '
	printf "%s\n" "\$(no) \$HOME {0} {cc} \"é" >list &&
	flux bulksubmit --watch --quiet --env=A={} sh -c "printenv A; echo \"\$0\"" {} <list >out &&
	cat list list >twice && test_cmp twice out
'
test_expect_success 'bytes that are not UTF-8 survive in arguments, lists and the environment' '
	printf "a\377b\n" >bytes && cat bytes bytes >twice &&
	A=$(cat bytes) flux bulksubmit --watch --quiet sh -c "printenv A; echo \$0" {} <bytes >out &&
	cmp twice out
'
test_expect_success 'added files, limits and requirements reach the job' '
	echo carried >small &&
	prints "carried 77 1" sorted flux run --add-file=small --rlimit=nofile=77 --requires=rank:1 \
		sh -c "echo \$(cat {{tmpdir}}/small) \$(ulimit -n) \$(flux getattr rank)"
'
test_expect_success 'a dependency and a begin time hold a job back' '
	first=$(flux submit --begin-time=+1h true) &&
	second=$(flux submit --dependency=afterany:$first echo second) &&
	prints "DEPEND DEPEND" sorted flux jobs -no {state} $first $second &&
	refused "has not started" flux job timeleft $second &&
	flux cancel $first && prints second flux job attach $second
'
test_expect_success 'ids are ASCII without a UTF-8 locale, and accepted back' '
	job=$(LC_ALL=C flux submit true) && echo $job | grep ^f && flux job status $job
'
test_expect_success 'the caller may have no input, and no directory' '
	prints hi flux run echo hi <&- &&
	mkdir gone && (cd gone && rmdir ../gone && test_must_fail flux run true) 2>error &&
	grep "directory no longer exists" error
'
test_expect_success 'flux watch shows finished and future output, and gives the highest code' '
	old=$(flux submit --wait echo old) && new=$(flux submit --urgency=hold sh -c "echo new; exit 4") &&
	{ flux watch -l $old $new >out & } && flux job urgency $new default &&
	test_expect_code 4 wait $! &&
	printf "%s\n" "$old: 0: old" "$new: 0: new" >expected && test_cmp expected out
'
test_expect_success 'flux watch selects jobs, up to a count' '
	prints old flux watch --filter=completed --count=1 &&
	flux cancel --all && flux queue idle && flux watch --active >out && test_must_be_empty out &&
	test_expect_code 143 flux watch -v --all >out 2>error &&
	test $(grep -c ": complete: " error) -gt 1500 && grep -x out40 out &&
	refused "selection option" flux watch
'
test_done
