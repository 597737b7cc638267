#!/bin/sh
test_description='starting and ending an instance'
. "$(dirname "$0")/sharness.sh"

start() { timeout -k 30 120 flux start "$@"; }

# Every process of an instance inherits its TMPDIR, which is how leftovers are found.
TMPDIR=$(mktemp -d) && export TMPDIR
nothing_is_left() {
	for pid in $(TMPDIR=/ grep -slxz "TMPDIR=$TMPDIR" /proc/[0-9]*/environ | cut -d/ -f3); do
		[ ! -e "/proc/$pid" ] || ! cat "/proc/$pid/cmdline" || return
	done
	[ -z "$(ls -A "$TMPDIR" | tee /dev/stderr)" ]
}

# Starts a job on each rank, with a child of its own, and then says so.
cat >busy <<'EOT'
#!/bin/sh
flux submit -N "$(flux getattr size)" --wait-event=start --quiet \
	sh -c 'sleep 300 & echo >started; wait' || exit
head -n "$(flux getattr size)" <>started >/dev/null
EOT
chmod +x busy && mkfifo started

# signalled SIGNAL OPTIONS: the signal goes to flux start, whose process id the shell has kept.
signalled() {
	timeout -k 30 120 sh -c 'exec flux start $1 sh -c "./busy; kill -$0 $$; exec sleep 300"' "$@"
}

test_expect_success 'the exit code is that of the initial program' '
	start true &&
	test_expect_code 7 start -s3 "exit 7" &&
	test_expect_code 137 start -s2 sh -c "kill -9 \$\$"
'
test_expect_success 'a program that cannot run is named' '
	test_expect_code 127 start -s2 no-such-program argument 2>err &&
	grep "no-such-program: No such file" err
'
test_expect_success 'a script may lack #!, and our parent may ignore SIGCHLD' '
	echo "exit \$1" >bare && chmod +x bare &&
	test_expect_code 4 timeout -k 30 120 env --ignore-signal=CHLD flux start ./bare 4
'
test_expect_success 'the path of a program goes through no shell' '
	printf "#!/bin/sh\necho fine\n" >"a b;c" && printf "#!/no/such\n" >lost && chmod +x "a b;c" lost &&
	prints fine env SHELL=/bin/false timeout 120 flux start "./a b;c" &&
	test_expect_code 127 start ./lost 2>err && grep "lost: its #! line names an interpreter" err
'
test_expect_success 'the configuration is checked, once' '
	refused "exec.imp is not supported" flux start --conf=exec.imp=/x true &&
	start -s2 --conf=resorce.exclude=0 true 2>err && prints 1 grep -c "did you mean" err
'
test_expect_success 'a shell needs a terminal' '
	refused "not a tty" flux start -s2
'
test_expect_success 'the program has our input, and its options and bytes are its own' '
	echo in | start sh -c "cat; printf \"%s %s\" \"\$0\" \"\$1\"" -s3 "$(printf "a\377")" >out &&
	printf "in\n-s3 a\377" | cmp - out
'
test_expect_success 'a job runs on every broker of a deep tree, and nothing is logged' '
	start -s7 -Stbon.topo=kary:2 flux run -N7 printenv FLUX_URI >uris 2>err &&
	test "$(sort -u uris | wc -l)" = 7 &&
	test_must_be_empty err
'
test_expect_success 'the end of the program leaves no job, broker or file' '
	start -s3 ./busy && nothing_is_left
'
test_expect_success 'nor does SIGTERM' '
	test_expect_code 143 signalled TERM -s3 && nothing_is_left
'
test_expect_success 'nor SIGINT' '
	test_expect_code 130 signalled INT -s3 && nothing_is_left
'
test_expect_success 'nor SIGHUP to a lone broker' '
	test_expect_code 129 signalled HUP && nothing_is_left
'
test_expect_success 'nor killing flux start itself' '
	{ signalled KILL -s3; echo $? >code; } | timeout 120 cat &&
	prints 137 cat code &&
	test -z "$(ls -A "$TMPDIR")"
'
test_expect_success 'the program of a killed rank 0 is hung up' '
	cat >orphan <<-\EOT &&
		sleep 300 &
		trap "echo hung up; exit" HUP
		kill -9 $(flux getattr broker.pid)
		wait
	EOT
	mkdir "$TMPDIR/orphan" &&
	start -s2 --rundir="$TMPDIR/orphan" sh orphan | timeout 120 cat >out &&
	rm -r "$TMPDIR/orphan" && grep "hung up" out
'
test_expect_success 'a program that traps a signal can still run jobs' '
	cat >trapper <<-\EOT &&
		sleep 300 &
		trap "kill -9 $!; flux run -N2 echo tidy; exit 5" TERM
		kill $1
		wait
	EOT
	test_expect_code 5 timeout -k 30 120 sh -c "exec flux start -s2 sh trapper \$\$" >out &&
	prints 2 grep -c tidy out
'
test_expect_success 'flux shutdown hangs the program up, and waits for the end' '
	keep_instance one start -s2 &&
	flux shutdown "$(cat one.uri)" &&
	refused "Unable to connect" flux shutdown "$(cat one.uri)" &&
	test_expect_code 129 wait $kept && nothing_is_left
'
test_expect_success 'a long TMPDIR works' '
	long=$PWD/$(printf %0150d 0) && mkdir "$long" &&
	prints ok env TMPDIR="$long" timeout 120 flux start -s2 flux run echo ok
'
test_expect_success 'a statedir is kept, and a rundir is unless flux start made it' '
	mkdir "$TMPDIR/mine" &&
	start -s2 --rundir="$TMPDIR/mine" -Sstatedir=state true &&
	rmdir "$TMPDIR/mine" && test -n "$(ls state)" &&
	start -s2 --rundir="$TMPDIR/new" true && nothing_is_left
'
test_expect_success 'a rundir that is in use is refused, and its instance is unharmed' '
	keep_instance two start -s2 --rundir="$TMPDIR/taken" &&
	test_must_fail start -s2 --rundir="$TMPDIR/taken" true 2>err && grep "local-0 is in use" err &&
	refused "local-0 is in use" flux start --rundir="$TMPDIR/taken" true &&
	test -S "$TMPDIR/taken/tbon-0" &&
	flux proxy "$(cat two.uri)" flux run -N2 true &&
	flux shutdown "$(cat two.uri)" && test_expect_code 129 wait $kept
'
test_expect_success 'the sockets of a killed broker do not keep the next from starting' '
	mkdir "$TMPDIR/stale" &&
	test_expect_code 137 start -s2 --rundir="$TMPDIR/stale" sh -c "kill -9 \$PPID" &&
	test -S "$TMPDIR/stale/local-0" &&
	start -s2 --test-rundir="$TMPDIR/stale" --test-rundir-cleanup true && nothing_is_left
'
rm -rf "$TMPDIR"
test_done
