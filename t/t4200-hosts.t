#!/bin/sh
test_description='brokers on eight hosts, with no launcher'
. "$(dirname "$0")/sharness.sh"
. "$test_library/hosts.sh"
test_in_private_network

start() { timeout -k 30 120 flux start "$@"; }
on() { host=$1 && shift && on_host "$host" timeout -k 30 120 "$@"; }
inside() { on host0 env FLUX_URI="$leader" "$@"; }
follower() { on "$1" flux start -c eight.toml -Stbon.topo=kary:2 >"$1.log" 2>&1; }

test_expect_success 'the recipe in the manual works, with rank 0 started last' '
	add_hosts 8 &&
	recipe clusters.md "The workflow" >workflow.sh && chmod +x workflow.sh &&
	recipe clusters.md "Without a launcher" >cluster.toml && flux keygen curve.cert &&
	for k in 3 2 1 0; do
		{ on host$k flux start -c cluster.toml ./workflow.sh; echo $? >code$k; } &
	done && wait &&
	prints "0 0 0 0" sh -c "cat code? | xargs" &&
	prints "$(seq -f host%g 0 3)" sort hosts.txt &&
	prints "sample 100" cat result-100.txt
'
test_expect_success 'seven of eight hosts are a quorum' '
	hosts_config 8 >eight.toml &&
	for k in $(seq 6); do follower host$k & done &&
	keep_instance eight on host0 flux start -c eight.toml -Stbon.topo=kary:2 -Sbroker.quorum=7 &&
	leader=$(flux uri --local "$(cat eight.uri)") &&
	inside flux overlay status --down --no-pretty >out && grep -x "7 host7: offline" out
'
test_expect_success 'a broker with another certificate does not get in' '
	flux keygen other.cert && sed s/hosts.cert/other.cert/ eight.toml >other.toml &&
	test_must_fail on host7 flux start -c other.toml -Stbon.topo=kary:2 \
		-Sbroker.quorum-timeout=1s 2>err &&
	grep "no answer from rank 3 at tcp://host3:8050.*certificate" err &&
	prints partial inside flux overlay status --summary
'
test_expect_success 'the last host joins late, and takes jobs' '
	{ follower host7 & } &&
	inside flux run -N8 hostname >out &&
	prints "$(seq -f host%g 0 7)" sort out
'
test_expect_success 'when an inner broker is killed, those below it attach to rank 0' '
	kill -9 "$(inside flux exec -r1 flux getattr broker.pid)" &&
	inside flux overlay status --wait=degraded --summary &&
	inside flux run -N7 hostname >out &&
	prints "$(seq -f host%g 0 7 | grep -v host1)" sort out &&
	prints 0 inside flux overlay parentof 3
'
test_expect_success 'it can be started again' '
	{ follower host1 & } &&
	prints full inside flux overlay status --wait=full --summary &&
	inside flux run -N8 true
'
test_expect_success 'flux shutdown ends every broker' '
	inside flux shutdown && wait && ! grep -i "traceback\|internal error" *.log
'
test_expect_success 'keys from a launcher let an orphan attach to its grandparent' '
	cat >heal <<-\EOT &&
		flux getattr tbon.endpoint | cut -d: -f1
		kill -9 $(flux exec -r1 flux getattr broker.pid)
		flux overlay status --wait=degraded --summary
		flux run -N2 flux getattr rank | sort
	EOT
	start -s3 -Stbon.topo=kary:1 --test-pmi-clique=per-broker sh heal >out &&
	prints "tcp degraded 0 2" xargs <out
'
test_expect_success 'brokers can meet over IPv6' '
	start -s2 -Stbon.prefertcp=1 -Stbon.interface-hint=::1/128 flux getattr tbon.endpoint >out &&
	grep -F "tcp://[::1]:" out
'
test_done
