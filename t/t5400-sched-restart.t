#!/bin/sh
test_description='drains and queue states outlast the instance; a nested one inherits its nodes'
. "$(dirname "$0")/sharness.sh"

# again HOSTS SCRIPT: runs SCRIPT in an instance on those hosts, from the one state directory.
again() {
	timeout -k 30 120 flux start -s "$(flux hostlist -c "$1")" --test-hosts="$1" \
		-c conf -Sstatedir="$PWD/state" sh -ec "$2"
}
drains='flux resource drain -no "{ranks} {nodelist} {reason}"'

test_expect_success 'an instance is left with drains, and queues that are off' '
	mkdir conf state &&
	printf "[queues.a]\n[queues.b]\n" >conf/queues.toml &&
	again "n[0-3]" "
		flux resource drain n1 fan; flux resource drain n3 disk
		flux queue start --all; flux queue stop -m later a; flux queue disable -m full b
		flux queue stop --nocheckpoint b"
'
test_expect_success 'a smaller allocation has them, by host' '
	again n3,n7 "$drains; flux queue status; flux resource undrain n3" >actual &&
	cat >expected <<-EOF &&
	0 n3 disk
	a: Job submission is enabled
	a: Scheduling is stopped: later
	b: Job submission is disabled: full
	b: Scheduling is started
	EOF
	test_cmp expected actual
'
test_expect_success 'a host that was absent is still drained when it is back' '
	prints "2 n1 fan" again n3,n0,n1 "$drains"
'
test_expect_success 'reload reads the files again' '
	prints "a b c" again n0 "
		echo [queues.c] >conf/z.toml; flux config reload
		flux queue list -no {queue} | xargs"
'
test_expect_success 'a nested instance has the cores and properties of its job' '
	cat >outer.toml <<-EOF &&
		resource.noverify = true
		resource.config = [{ hosts = "n[0-2]", cores = "0-15" }, { hosts = "n2", properties = ["x"] }]
	EOF
	timeout -k 30 120 flux start -s3 --test-hosts="n[0-2]" -c outer.toml \
		flux alloc -N2 -n2 -c5 --requires=rank:1-2 \
		flux resource list -s all -no "{rlist}:{properties}" >actual &&
	printf "%s\n" "rank0/core[0-4]:" "rank1/core[0-4]:x" >expected &&
	test_cmp expected actual
'
test_done
