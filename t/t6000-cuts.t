#!/bin/sh
test_description='links between hosts are cut, reset and restored

Rank 0 is above 1 and 2, and 1 is above 3 and 4. Each is on a host of its own.'
. "$(dirname "$0")/sharness.sh"
. "$test_library/hosts.sh"
test_in_private_network

# boot TIMEOUT: starts an instance, which lasts until halt.
boot() {
	rm -f ./*.code ./pipe-* uri && mkfifo uri &&
		for rank in 0 1 2 3 4; do
			{
				on_host host$rank flux start -c hosts.toml -Stbon.topo=kary:2 \
					-Stbon.peer-timeout="$1" sh -c 'echo $FLUX_URI >uri; exec sleep 600'
				echo $? >$rank.code
			} >$rank.log 2>&1 &
			eval "broker$rank=\$!"
		done &&
		FLUX_URI=$(timeout 120 cat uri) && export FLUX_URI
}

leader() { on_host host0 timeout 120 flux "$@"; }

halt() {
	leader shutdown && wait && ! grep -e 'internal error' -e Traceback ./*.log
}

# relay RANK: starts a job there that prints what is written to pipe-RANK, up to a line "end".
relay() {
	mkfifo "pipe-$1" &&
		leader submit --requires="rank:$1" sh -c "echo \$\$ >pid-$1; exec sed -u '/end/Q' <>pipe-$1" \
			>"job-$1" &&
		echo ready >"pipe-$1"
}

# undisturbed RANK LAST: that job succeeds at its one attempt, with the numbers up to LAST.
undisturbed() {
	echo end >"pipe-$1" && leader job attach "$(cat "job-$1")" >output &&
		{ echo ready && seq "$2"; } | test_cmp - output &&
		leader job eventlog "$(cat "job-$1")" >eventlog && ! grep -e exception -e retry eventlog
}

reset_host() { on_host "$1" ss --kill --tcp state established; }

ranks_up() { leader resource list -s up -no '{ranks}'; }

test_expect_success 'an instance starts across five hosts' '
	add_hosts 5 && hosts_config 5 >hosts.toml && boot 5m
'
test_expect_success 'a cut that is restored within the timeout loses and repeats nothing' '
	relay 1 && relay 3 &&
	cut_host host1 &&
	seq 5000 >pipe-1 && seq 5000 >pipe-3 &&
	{ leader exec -r 4 sh -c "echo once >>ran" & } && asked=$! &&
	leader event sub --count=2 heartbeat.pulse &&
	test_path_is_missing ran &&
	restore_host host1 &&
	undisturbed 1 5000 && undisturbed 3 5000 &&
	wait $asked && prints once cat ran &&
	prints 0-4 ranks_up
'
# The kernel may have been built without the means to kill a socket.
python3 -c '
import socket, subprocess
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname())
subprocess.run(["ss", "--kill", "--tcp", "dst", "127.0.0.1"], capture_output=True)
exit(not client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))' && test_set_prereq RESET
test_expect_success RESET 'connections that are reset with data in flight lose and repeat nothing' '
	rm pipe-3 && relay 3 &&
	seq 1 5000 >pipe-3 && reset_host host1 &&
	seq 5001 10000 >pipe-3 && reset_host host1 &&
	seq 10001 15000 >pipe-3 && reset_host host3 &&
	undisturbed 3 15000 &&
	prints 0-4 ranks_up
'
test_expect_success 'the instance shuts down in order' '
	halt && test "$(cat 1.code 2.code 3.code 4.code | sort -u)" = 0
'
test_expect_success 'past the timeout the host is lost, and those below it attach to rank 0' '
	boot 5s && relay 1 && relay 3 &&
	cut_host host1 && seq 5000 >pipe-3 &&
	leader job wait-event "$(cat job-1)" exception >exception &&
	grep "node failure on host1 (rank 1)" exception &&
	undisturbed 3 5000 &&
	leader run -N4 hostname >names && prints "host0 host2 host3 host4" echo $(sort names)
'
test_expect_success 'the lost broker ends its tasks and exits, and stays out when the link is back' '
	wait $broker1 && prints 1 cat 1.code && grep "exiting: lost rank 0" 1.log &&
	is_gone "$(cat pid-1)" &&
	restore_host host1 &&
	prints 0,2-4 ranks_up &&
	halt
'
test_done
