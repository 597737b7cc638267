#!/bin/sh
test_description='nodes on several hosts join a served instance'
. "$(dirname "$0")/sharness.sh"
. "$test_library/hosts.sh"
test_in_private_network

export FLUX_URI="dir:$PWD/state"
on() { host=$1 && shift && on_host "$host" timeout -k 30 200 "$@"; }
ask() { timeout -k 5 100 flux "$@"; }

test_expect_success 'a leader on loopback is not dialled from another host' '
	add_hosts 5 && ask serve -Stbon.interface-hint=lo state &&
	test_must_fail on host0 flux join state 2>err && grep "listens only on.*loopback" err &&
	ask shutdown
'
test_expect_success 'one host joins alone, and a job runs there' '
	ask serve state && grep "tcp://10.77.0.254:" state/contact &&
	{ { on host3 flux join state >alone.log 2>&1; echo $? >alone.code; } & } &&
	prints host3 ask run hostname
'
test_expect_success 'a stranger is refused, with no secret or with another' '
	mkdir stranger && jq ".directory = \"stranger\"" state/contact >stranger/contact &&
	test_must_fail on host4 flux join stranger 2>err && grep "cannot read the secret" err &&
	python3 -c "import zmq; print(*(key.decode() for key in zmq.curve_keypair()))" >stranger/secret &&
	test_must_fail on host4 flux join stranger 2>err && grep "has refused this node" err &&
	grep "refused a connection from 10.77.0.5" state/log &&
	prints 2 ask getattr size
'
command -v mpiexec.hydra >/dev/null && test_set_prereq HYDRA
test_expect_success HYDRA 'three hosts join as a subtree' '
	{ { across_hosts 3 flux join state >group.log 2>&1 </dev/null; echo $? >group.code; } & } &&
	ask run -N3 hostname >out && prints "$(seq -f host%g 0 2)" sort out &&
	prints 0 ask overlay parentof 2 && prints 2 ask overlay parentof 4
'
test_expect_success 'a job outlives its leader, whose successor is on another host' '
	id=$(ask submit --requires=host:host3 sh -c "until [ -e go ]; do sleep 0.1; done; hostname") &&
	ask job wait-event "$id" start && kill -9 "$(ask getattr broker.pid)" && touch go &&
	on host4 flux serve state && grep "tcp://10.77.0.5:" state/contact &&
	prints host3 on host4 flux job attach "$id"
'
test_expect_success 'serving it on yet another host leaves that leader alone' '
	ask serve state 2>err && grep "served already, by process .* on host4" err
'
test_expect_success 'flux shutdown ends every node, with exit code 0' '
	on host4 flux overlay status --wait=full --summary && on host4 flux shutdown && wait &&
	prints 0 sort -u *.code && ! grep -i "traceback\|internal error" *.log state/log
'
test_done
