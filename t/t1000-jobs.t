#!/bin/sh
test_description='flux jobs and flux pgrep, on jobs of every status'
. "$(dirname "$0")/sharness.sh"
test_under_flux 2

names() { flux jobs -no '{name}' "$@" >.names && xargs <.names; }
export XDG_CONFIG_HOME="$PWD/home" XDG_CONFIG_DIRS="$PWD/first:$PWD/second"

test_expect_success 'with no jobs there are only headings, and --stats-only fails' '
	prints "       JOBID USER     NAME       ST NTASKS NNODES     TIME INFO" flux jobs &&
	test_expect_code 1 flux jobs --stats-only
'
test_expect_success 'make a job of each status' '
	good=$(flux submit --wait --job-name=good true) &&
	bad=$(flux submit --job-name=bad sh -c "exit 3") &&
	test_expect_code 3 flux job status $bad &&
	late=$(flux submit --job-name=late -t 0.1s sleep 300) &&
	flux job wait-event -q $late clean &&
	dropped=$(flux submit --job-name=dropped --urgency=hold true) &&
	flux cancel -m "not needed" $dropped &&
	busy=$(flux submit --job-name=busy --requires=rank:1 -t 1h sleep 300) &&
	flux job wait-event -q $busy start &&
	held=$(flux submit --job-name=held-for-a-long-time --urgency=hold -t 90m true) &&
	after=$(flux submit --job-name=after --dependency=afterok:$busy true)
'
test_expect_success 'the four ways to end are told apart' '
	prints "CD|0|Exit 0
F|3|Exit 3
CA|-128|Canceled: not needed
TO|142|Timeout" flux jobs -no "{status_abbrev}|{returncode}|{inactive_reason}" \
		$good $bad $dropped $late
'
test_expect_success 'pending jobs come first, and the rest with the latest first' '
	prints "held-for-a-long-time after busy" names &&
	prints "held-for-a-long-time after busy dropped late bad good" names -a
'
test_expect_success 'the default columns split on white space, and say why a job waits' '
	flux jobs --no-header $held $after | tr -s " " >rows &&
	prints " $held $(id -un) held-for-+ S 1 - 1.5h held
 $after $(id -un) after D 1 - - depends:after-success=$busy" cat rows
'
test_expect_success 'filters combine' '
	prints "busy late bad" names -f run,failed --filter=TIMEOUT &&
	prints "bad" names -a --name=bad &&
	prints "busy" names --include=1 &&
	prints "busy" names --include="$(hostname),elsewhere[1-3]" &&
	prints "" names -a --user=$(($(id -u) + 1)) &&
	prints "" names -a --queue=none
'
test_expect_success '--since keeps the jobs that were still active then' '
	prints "held-for-a-long-time after busy dropped" \
		names --since=$(flux jobs -no "{t_inactive}" $late | sed "s/\$/0001/") &&
	refused "in the future" flux jobs --since=tomorrow &&
	refused "not a date" flux jobs --since=whenever
'
test_expect_success 'the command line of Nextflow works' '
	flux jobs --suppress-header --format="{id.f58} {status_abbrev}" --since=-15m \
		--user=$(id -un) >listed &&
	test $(wc -l <listed) = 7 && grep -x "$busy R" listed && grep "^ƒ" listed
'
test_expect_success '--count warns only when it left jobs out' '
	flux jobs -c2 >out 2>err && test $(wc -l <out) = 3 && grep truncated err &&
	flux jobs -c3 >out 2>err && test $(wc -l <out) = 4 && ! test -s err
'
test_expect_success '--sort overrides the order in the format' '
	prints "bad dropped good late" names -f inactive --sort=name &&
	prints "late bad good dropped" names -f inactive -o "sort:name {name}" --sort=-returncode &&
	refused "Invalid sort key: size" flux jobs --sort=size
'
test_expect_success '--json has only what a job has, and one id gives one object' '
	flux jobs --json $bad >one &&
	prints "[\"$bad\",\"FAILED\",3,768]" jq -c "[.jobid,.result,.returncode,.waitstatus]" one &&
	flux jobs --json >all &&
	prints "[false,false,true]" jq -c "[.jobs[] | has(\"runtime\")]" all &&
	refused "only one of" flux jobs --json --stats
'
test_expect_success '--stats counts every bad end as a failure' '
	prints "1 running, 1 completed, 3 failed, 2 pending, 0 inactive purged" flux jobs --stats-only &&
	flux job stats >stats &&
	prints "[7,1,1,1]" jq -c "[.job_states.total,.failed,.canceled,.timeout]" stats
'
test_expect_success 'color follows the result, and is off for a pipe' '
	flux jobs -a --color -no "{name}" >colored &&
	grep -x "$(printf "\033\\[01;31mbad\033\\[0;0m")" colored && grep -x busy colored &&
	refused "always, never or auto" flux jobs --color=purple
'
test_expect_success '--width cuts lines short' '
	prints "held-f+" flux jobs -w7 -no "{name}" $held
'
test_expect_success 'an unknown id is told of, and fails when there is no other' '
	flux jobs -no "{name}" 123 $good >out 2>err &&
	prints good cat out && prints "JobID 123 unknown" cat err &&
	refused "JobID 123 unknown" flux jobs 123
'
test_expect_success 'every built-in format works' '
	flux jobs -o help | awk "/^  /{print \$1}" >formats && test $(wc -l <formats) = 6 &&
	for format in $(cat formats); do
		flux jobs -a -o $format >out && test $(wc -l <out) = 8 || return 1
	done
'
test_expect_success 'a job that has run shows its CPU time and memory' '
	flux jobs --json $good >good && jq -e ".cputime >= 0 and .maxrss > 100000" good
'
test_expect_success 'named formats come from files, where the user outranks the site' '
	mkdir -p home/flux first/flux second/flux &&
	printf "\357\273\277[formats.mine]\r\n\r\nformat = \"é {name}\"\r\n" >home/flux/flux-jobs.toml &&
	printf "formats:\n  mine: {format: other}\n  site: {format: \"1 {name}\"}\n" \
		>first/flux/flux-jobs.yaml &&
	echo "{\"formats\": {\"site\": {\"format\": \"2 {name}\"}}}" >second/flux/flux-jobs.json &&
	prints "é good" flux jobs -no mine $good &&
	prints "1 good" env FLUX_JOBS_FORMAT_DEFAULT=site flux jobs -n $good &&
	flux jobs -o get-config=long >home/flux/flux-jobs.toml &&
	refused "flux-jobs.toml: the format long is built in" flux jobs -o site
'
test_expect_success 'bad formats and filters get one line' '
	refused "Unknown format field: nmae" flux jobs -o "{nmae}" &&
	refused "Error in user format" flux jobs -o "{name" &&
	refused "cannot format {name}: .* is not a number" flux jobs -o "{name!F}" &&
	refused "Invalid filter specified: done" flux jobs -f done &&
	refused "Invalid user" flux jobs -u no-such-user
'
test_expect_success 'memos show as fields' '
	flux job memo $held sweep.step=3 owner=me &&
	prints "3 me |" flux jobs -no "{user.sweep.step} {annotations.user.owner} {user.owner.x}|" $held
'
test_expect_success 'no memo can spoil the listing or the eventlog' '
	refused "100 levels" flux job memo $held $(seq -s. 398)=1 &&
	refused "plain JSON" flux job memo $held loss=1e999 &&
	refused "64 KiB" flux job memo $held $(seq -f "%g=1234567890" 5000) &&
	refused "--volatile is not supported" flux job memo --volatile $held a=1 &&
	flux job memo $held loss=NaN &&
	flux jobs --json $held | jq -e ".annotations.user.loss == \"NaN\""
'
test_expect_success 'pgrep matches names and ranges of ids' '
	prints "$busy" flux pgrep "^b" &&
	prints "$busy
$bad" flux pgrep -a "^b" &&
	prints "late" flux pgrep -a -no "{name}" $good..$busy t &&
	test_expect_code 1 flux pgrep nothing &&
	test_expect_code 2 flux pgrep "("
'
test_expect_success 'pkill cancels only what matches' '
	flux pkill --wait "^(busy|after)$" &&
	prints "held-for-a-long-time" names &&
	test_expect_code 1 flux pkill busy
'
test_expect_success 'a name stays text, and on one line' '
	name=$(printf "{id}\033[2J\n%%s\377é") &&
	job=$(flux submit --dry-run true | jq ".attributes.system.job.name = \"NAME\"" |
		sed "s/NAME/{id}\\\\u001b[2J\\\\n%s\\\\udcffé/" | flux job submit) &&
	prints "{id}\\x1b[2J\\n%s\\xffé" flux jobs -a -no "{name}" --name="$name" &&
	prints "{id}\\x1b[2J\\n%s\\xff\\xe9" env PYTHONIOENCODING=ascii \
		flux python -m flux_cmd jobs -no "{name}" $job
'
test_expect_success 'a closed pipe ends a listing quietly' '
	flux submit --cc=1-1500 --urgency=hold --quiet true &&
	flux jobs -c0 -o "{id} {name:>500}" 2>err | head -1 && ! test -s err
'
test_expect_success 'pkill has no limit but the one it is given' '
	flux pkill -c 100 true 2>err && grep "Canceled 100 jobs" err &&
	flux pkill -f pending true 2>err && grep "Canceled 1400 jobs" err
'
test_expect_success 'purged jobs leave the listing, and are counted' '
	flux job purge -f $good $bad &&
	prints "" names -a --name=good --name=bad &&
	flux jobs --stats -c1 -n | grep " 2 inactive purged"
'
test_done
