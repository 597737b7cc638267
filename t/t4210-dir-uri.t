#!/bin/sh
test_description='dir:DIR from hosts that share only the directory with the leader'
. "$(dirname "$0")/sharness.sh"
. "$test_library/hosts.sh"
test_in_private_network

export FLUX_URI="dir:$PWD/campaign"
on() { host=$1 && shift && on_host "$host" timeout -k 30 120 "$@"; }
soon() { timeout 60 sh -c "until $1; do sleep 0.1; done"; }

test_expect_success 'a client on one host runs a job on a second, through a leader on a third' '
	add_hosts 3 &&
	on host0 flux serve campaign >serve.log 2>&1 &&
	{ on_host host1 timeout -k 30 300 flux join campaign >join.log 2>&1 & } &&
	prints host1 on host2 flux run hostname &&
	prints host0 on host2 flux getattr hostname
'
test_expect_success 'commands name the hosts that are there' '
	prints "host[0-1]" on host2 flux hostlist instance &&
	prints 1 on host2 flux overlay lookup host1 &&
	on host2 flux ping --count=1 host1 >out && grep "rank 1" out &&
	prints host1 on host2 flux exec --exclude=0 hostname &&
	prints host1 on host2 flux jobs -ano {nodelist}
'
test_expect_success 'much input and output cross the door whole' '
	seq 500000 >numbers &&
	on host2 flux exec --rank=1 cat <numbers >back && cmp numbers back
'
test_expect_success 'a client with another secret is refused, and the leader logs it' '
	mkdir stranger && jq ".directory = \"stranger\"" campaign/contact >stranger/contact &&
	python3 -c "from flux_common.host.contact import *; join_secret(\"stranger\", create=True)" &&
	test_must_fail on host2 env FLUX_URI=dir:stranger flux jobs 2>err &&
	grep "the leader on host0 refused the secret" err &&
	on host2 flux dmesg >log && grep "refused a connection from 10.77.0.3" log
'
test_expect_success 'when the network falls silent, each side gives the other up' '
	cat >service.py <<-EOF &&
		import flux, pathlib
		handle = flux.Flux()
		handle.service_register("afar").get()
		pathlib.Path("offered").touch()
		handle.event_recv()
	EOF
	{ on host2 flux python service.py 2>client.err & } && client=$! &&
	soon "[ -e offered ]" && cut_host host2 &&
	test_must_fail on host0 flux ping --count=1 afar 2>err && grep "has disconnected" err &&
	test_must_fail wait $client && grep "connection to the Flux broker was lost" client.err
'
test_expect_success 'a new client gives up on a silent leader' '
	test_must_fail on host2 flux jobs 2>err && restore_host host2 &&
	grep "the leader of .*campaign on host0 .* at tcp://10.77.0.1:" err
'
test_expect_success 'a leader that is shut down from afar can at once start on another host' '
	on host1 flux shutdown --keep-running &&
	on host2 flux serve campaign >>serve.log 2>&1 &&
	prints host2 on host0 flux getattr hostname &&
	prints host1 on host0 flux run hostname
'
test_expect_success 'a plain shutdown from afar ends the nodes too' '
	on host0 flux shutdown && wait &&
	refused "has no leader now" flux jobs
'
test_done
