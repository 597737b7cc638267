#!/bin/sh
test_description='flux jobs -R and flux pstree, over nested instances'
. "$(dirname "$0")/sharness.sh"
test_under_flux 2

unset COLUMNS
cat >inner.sh <<'END'
#!/bin/sh
simulated='--setattr=exec.test.run_duration=300s'
flux submit --wait --job-name=done true
flux submit --cc=1-2 --urgency=hold --job-name=held true
flux job wait-event $(flux submit $simulated --job-name=leaf true) start
echo >ready
flux queue drain
END

test_expect_success 'start an instance with jobs in it, beside a plain job' '
	mkfifo ready &&
	outer=$(flux batch -N1 --job-name=outer inner.sh) && timeout 120 cat ready &&
	plain=$(flux submit --job-name=plain sleep 300) && flux job wait-event -q $plain start
'
test_expect_success 'jobs -R lists each instance under its id' '
	prints "NAME
plain
outer

$outer:
held
held
leaf" flux jobs -R -o "{name}" &&
	prints "plain
outer" flux jobs -R --level=0 -no "{name}" &&
	flux jobs -R --json >all &&
	prints "[0,3]" jq -c "[.jobs[].jobs | length]" all
'
test_expect_success 'the fields of instances are empty for other jobs' '
	prints "||
PD:2 R:1 CD:1 F:0|25%|1" \
		flux jobs -no "{instance.stats}|{instance.progress!P}|{instance.resources.all.nnodes}"
'
test_expect_success 'pstree draws the hierarchy, and merges equal leaves' '
	prints ".
├── plain:R
└── outer
    ├── 2*[held:S]
    ├── leaf:R
    └── done:CD" flux pstree -a &&
	prints "$outer outer
|-- held
\`-- held" flux pstree -pX --ascii -f pending $outer &&
	prints "plain
outer" flux pstree -L0 --skip-root=yes &&
	prints ".
├─pl+
└─ou+
  └─+" env COLUMNS=5 flux pstree -C
'
test_expect_success 'pstree shows details, of this instance too' '
	prints "NJOBS
    2 .
      ├── plain
    4 └── outer
          └── leaf" flux pstree --skip-root=no --detail-format="{instance.stats.total:>5}" &&
	for details in default progress resources stats; do
		flux pstree --skip-root=no -d $details >out && test $(wc -l <out) = 5 || return 1
	done
'
test_expect_success 'a timeline keeps the nodes of each instance apart' '
	flux jobs -R --timeline=trace.json &&
	jq -r ".traceEvents[] | select(.ph == \"X\") | .name" trace.json >names &&
	prints "done leaf outer plain" sh -c "sort names | xargs" &&
	grep "(rank 0)" trace.json >/dev/null && grep "(rank 0 of " trace.json >/dev/null &&
	refused "No such file" flux jobs --timeline=missing/trace.json
'
test_expect_success 'a job that names its own instance does not make a listing endless' '
	flux job memo $plain uri=$FLUX_URI &&
	timeout 120 flux jobs -R -no "{name}" >out && test $(grep -c plain out) = 33 &&
	timeout 120 flux pstree >out && test $(grep -c plain out) = 33
'
test_expect_success 'an instance that cannot be reached is a warning' '
	flux job memo $plain uri=local://$PWD/nowhere &&
	flux jobs -R >out 2>err && grep "WARNING: $plain" err && grep leaf out
'
test_done
