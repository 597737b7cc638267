#!/bin/sh
test_description='instances as jobs: flux batch, alloc and start'
. "$(dirname "$0")/sharness.sh"
test_under_flux 3

finish() { flux job status "$1"; }
mkfifo ready

test_expect_success 'a script runs with its directives and arguments, as it was when submitted' '
	cat >job.sh <<-\END &&
	#!/bin/sh
	# flux: -N2 --job-name=two --output={{name}}.{{id.dec}}
	# flux: --conf="""
	# flux: [mine]
	# flux: word = "é"
	# flux: """
	echo "$1" $(flux getattr size) $(flux getattr instance-level) $(flux config get mine.word)
	test $(flux getattr jobid) = $FLUX_ENCLOSING_ID -a -z "$FLUX_JOB_ID" && exit 3
	END
	job=$(flux batch --urgency=hold job.sh "a  b" 2>&1) && rm job.sh &&
	flux job urgency $job default && test_expect_code 3 finish $job &&
	prints "a  b 2 1 é" cat two.$(flux job id $job)
'
test_expect_success 'a script saved on Windows runs from standard input, into flux-ID.out' '
	job=$(printf "\357\273\277#!/bin/sh\r\n#FLUX: -n1\r\necho fine\r\n" | flux batch) &&
	finish $job && prints fine cat flux-$job.out
'
test_expect_success 'a script needs an interpreter and a size' '
	echo true >plain && refused "#!" flux batch -n1 plain &&
	refused "Number of slots" flux batch --wrap true &&
	refused "nonesuch: No such file" flux batch -n1 nonesuch
'
test_expect_success 'an empty environment still finds the broker' '
	prints fine flux job attach $(flux batch -n1 --env=-* --output=kvs --wrap echo fine)
'
test_expect_success 'a child has the cores of its job, and jobs there stay on them' '
	cpus="grep Cpus_allowed_list /proc/self/status" &&
	flux run -n1 sh -c "$cpus >outer; flux start sh -c \"flux resource list -s all -no {nnodes}:{ncores}; flux run $cpus >inner\"" >out &&
	prints 1:1 cat out && test_cmp outer inner
'
test_expect_success 'a child has the GPUs and properties of its job, numbered from zero' '
	cat >site.toml <<-END &&
	[resource]
	noverify = true
	[[resource.config]]
	hosts = "n[0-2]"
	cores = "0-7"
	gpus = "0-3"
	[[resource.config]]
	hosts = "n2"
	properties = ["fast"]
	END
	flux start -s3 --test-hosts=n[0-2] -c site.toml \
		flux alloc -N2 -n2 -c3 -g2 --requires=rank:1-2 flux kvs get resource.R >R &&
	prints "[[{\"children\":{\"core\":\"0-2\",\"gpu\":\"0-1\"},\"rank\":\"0-1\"}],{\"fast\":\"1\"}]" \
		jq -cS ".execution | [.R_lite, .properties]" R
'
test_expect_success 'a child verifies its nodes when it is told to' '
	flux start -s3 --test-hosts=n[0-2] -c site.toml \
		flux alloc -n1 --conf=resource.verify=true flux resource drain -no {reason} >reason &&
	grep "expected .n0." reason
'
test_expect_success 'a job in a child is given the real names of its devices' '
	prints 1,2 flux start -s3 --test-hosts=n[0-2] -c site.toml sh -c "
		flux submit --requires=rank:0 -g1 --wait-event=start sleep 300 >/dev/null &&
		flux alloc --requires=rank:0 -n1 -g2 flux run -g2 printenv CUDA_VISIBLE_DEVICES"
'
test_expect_success 'a child hands out only the memory that its job reserved' '
	flux alloc -n1 --mem=100M sh -c "flux run --mem=100M true && ! flux run --mem=101M true"
'
test_expect_success '--mem is for each slot, in the parent as in the child' '
	cat >memory.toml <<-END &&
	resource.noverify = true
	resource.config = [{hosts = "$(hostname)", cores = "0-7", memory = "1G"}]
	END
	refused "needs 1.172G of memory" flux start -c memory.toml flux alloc -N1 -n4 --mem=300M true &&
	test_must_fail flux start -c memory.toml \
		flux alloc -N1 -n4 --mem=100M flux run --mem=401M true 2>error &&
	grep "at most 400M" error
'
test_expect_success 'three levels deep, all have the time limit of the first' '
	flux alloc -N2 -t 10m flux alloc -N2 flux alloc -n1 sh -c "
		flux getattr instance-level; flux getattr jobid-path
		flux job timeleft; flux run flux job timeleft" >out &&
	{ read level && read path && read instance && read job; } <out &&
	test $level = 3 && echo $path | grep -E "^(/[^/]+){3}$" &&
	test $instance -le 600 -a $job -le $instance -a $job -gt 300
'
test_expect_success 'a new time limit reaches the instance and its running jobs' '
	cat >longer.sh <<-\END &&
	#!/bin/sh
	job=$(flux submit --wait-event=start sleep 300)
	flux --parent update $FLUX_ENCLOSING_ID duration=2h
	flux job wait-event -q $job resource-update
	test $(flux job timeleft $job) -gt 3600 -a $(flux job timeleft) -gt 3600
	END
	finish $(flux batch -n1 -t 5m longer.sh)
'
test_expect_success 'without a limit there is no end' '
	prints 4294967295 flux job timeleft && prints infinity flux run flux job timeleft -H
'
test_expect_success 'signals reach the script and the jobs that it runs' '
	cat >trap.sh <<-\END &&
	#!/bin/sh
	trap "echo script" USR1 TERM
	for signal in USR1 TERM; do
		job=$(flux submit -N2 --wait-event=exec.shell.start sleep 300)
		echo >ready
		flux job status $job
		flux job status $job
		echo $?
	done 2>/dev/null
	END
	job=$(flux batch -N2 --output=trapped trap.sh) &&
	for signal in USR1 TERM; do read _ && flux job kill -s $signal $job || return 1; done <>ready &&
	finish $job && prints "script 138 script 143" xargs <trapped
'
test_expect_success 'cancelling a batch job ends the tasks inside it' '
	job=$(flux batch -N2 --wrap "flux run sh -c \"echo \\\$\\\$ >ready; exec sleep 300\"") &&
	read pid <ready && flux cancel $job && test_expect_code 143 finish $job && is_gone $pid
'
test_expect_success 'a batch job that must be killed leaves no process and no directory' '
	job=$(flux batch -n1 --wrap "echo \$\$ \$(flux getattr rundir) >ready; exec sleep 300") &&
	read pid rundir <ready && flux job kill -s KILL $job && test_expect_code 137 finish $job &&
	is_gone $pid && flux job wait-event -q $job clean && test_path_is_missing $rundir
'
test_expect_success 'alloc --bg returns an instance that takes jobs until it is shut down' '
	job=$(flux alloc --bg -N2) &&
	prints "$(flux uri --remote $job)" flux jobs -no {uri} $job &&
	prints 2 flux proxy $job flux run flux getattr size &&
	flux shutdown $job && finish $job && prints 0 flux job timeleft $job
'
test_expect_success 'alloc --bg tells why an instance did not start' '
	test_must_fail flux alloc --bg -n1 --broker-opts=-Stbon.nonesuch=1 >out 2>error &&
	test_must_be_empty out && grep tbon.nonesuch error
'
test_expect_success 'alloc passes on input and the exit code, and has no shell without a terminal' '
	echo 5 | test_expect_code 5 flux alloc -n1 sh -c "read code; exit \$code" &&
	refused "not a tty" flux alloc -n1 </dev/null
'
test_expect_success 'the variables of a job whose instance is gone stop nothing' '
	prints 0 env FLUX_JOB_ID=f2 FLUX_URI=local://$PWD/gone flux start flux getattr instance-level
'
test_done
