#!/bin/sh
test_description='flux exec'
. "$(dirname "$0")/sharness.sh"
test_under_flux 4 -Stbon.topo=kary:2

run() { timeout 60 flux exec "$@"; }
sorted() { run "$@" >.unsorted && sort .unsorted | xargs; }
# Starts commands that print a line each, with their output on descriptor 7 and flux exec in $!.
begin() {
	rm -f out && mkfifo out && { env --default-signal=INT flux exec "$@" >out 2>err & } && exec 7<out
}

test_expect_success 'each chosen rank runs it, with a URI of its own' '
	prints "0: 0 1: 1 2: 2 3: 3" sorted -nl sh -c "echo \${FLUX_URI##*-}" &&
	prints "1: x 3: x" sorted -nl -r1-3 -x2 echo x
'
test_expect_success 'bad targets are refused' '
	refused "invalid --ranks specified: 4-9" flux exec -r2-9 true &&
	refused "No targets" flux exec -x0-3 true && refused x flux exec -rx true &&
	refused "--with-imp is not supported" flux exec --with-imp true
'
test_expect_success 'directory, environment and odd bytes carry over' '
	mkdir here && odd=$(printf "a\377") &&
	(cd here && export X=$odd && prints "$PWD $odd $odd" run -nr3 sh -c "echo \$PWD \$X \$0" "$odd") &&
	prints "$PWD/here" run -nr1 -d here pwd
'
test_expect_success 'a node that lacks the directory says so, and uses /tmp' '
	prints /tmp run -nr1 -d missing pwd 2>err &&
	grep "Could not change dir to $PWD/missing: .* Going to /tmp" err
'
test_expect_success 'the exit code is the highest, and failures are listed' '
	test_expect_code 2 run -n sh -c "exit \$((\${FLUX_URI##*-} / 2 * 2))" 2>err &&
	prints "[2-3]: Exit 2" cat err &&
	test_expect_code 143 run -nr1 sh -c "kill \$\$" 2>err && prints "1: Terminated" cat err &&
	test_expect_code 3 run -nq sh -c "exit 3" 2>err && test ! -s err
'
test_expect_success 'a program that cannot start gives 127 or 126' '
	test_expect_code 127 run -n nosuch 2>err && test $(grep -c "rank [0-3]: .*nosuch" err) = 4 &&
	test_expect_code 126 run -nr2 /etc/passwd
'
test_expect_success 'input reaches every rank, and output comes back whole' '
	head -c 30M /dev/urandom >data && sum=$(cksum <data) &&
	prints "$sum $sum" sorted -r0,3 cksum <data && run -r3 cat <data | cmp - data &&
	prints 0 run -nr1 wc -c <data && yes | run true
'
test_expect_success 'lines of different ranks do not mix' '
	run -nl seq 50000 >lines && test $(grep -c "^[0-3]: [0-9]*$" lines) = 200000 &&
	seq 50000 >expected && sed -n "s/^3: //p" lines | cmp - expected &&
	run -nlr1 sh -c "echo e >&2" 2>err && prints "1: e" cat err
'
test_expect_success 'SIGTERM and SIGINT are passed on' '
	for signal in TERM INT; do
		begin -nr2-3 sh -c "trap \"exit 7\" $signal; echo; while :; do sleep 0.1; done" &&
		read a <&7 && read a <&7 && kill -$signal $! && test_expect_code 7 wait $! || return 1
	done
'
test_expect_success 'repeated SIGINT gives up, and the commands are killed' '
	begin -nr3 sh -c "trap \"\" INT; echo \$\$; exec sleep 300" && read pid <&7 && client=$! &&
	{ while kill -INT $client; do sleep 0.1; done & } &&
	test_expect_code 130 wait $client && is_gone $pid
'
test_expect_success 'commands end with a client that is killed, or whose reader goes' '
	begin -nr3 sh -c "echo \$\$; exec sleep 300" && read pid <&7 && kill -9 $! && is_gone $pid &&
	pid=$(run -nr3 sh -c "echo \$\$; exec yes" 2>err | head -1) && is_gone $pid && test ! -s err
'
test_expect_success 'a daemon outlives the command that started it, but not the module' '
	mkfifo asked answered &&
	pid=$(run -nr1 sh -c "{ cat asked >answered; exec sleep 300; } >/dev/null 2>&1 & echo \$!") &&
	{ echo alive >asked & } && prints alive timeout 60 cat answered &&
	FLUX_URI=${FLUX_URI%0}1 flux module reload rexec && is_gone $pid
'
test_expect_success '--jobid counts the nodes of a running job' '
	id=$(flux submit -N2 --requires=rank:2-3 --wait-event=start sleep 300) &&
	prints "3: x" run -nl -j $id -r1 echo x && flux cancel $id && flux job wait-event $id clean &&
	refused "not currently running" flux exec -j $id true &&
	refused "job 123 not found" flux exec -j 123 true
'
test_expect_success 'a background command logs, and keeps its status if waitable' '
	run -r1 --bg --waitable --label=one sh -c "echo hello; exit 5" | grep "^1: [0-9]*$" &&
	refused "label one is in use" flux exec -r1 --bg --label=one true &&
	test_expect_code 5 run -r1 --attach one &&
	refused "no background process" flux exec -r1 --attach one &&
	run -nr1 flux dmesg | grep "one\[[0-9]*\]: hello" && test_expect_code 127 run --bg nosuch
'
test_expect_success 'an attached client detaches on SIGINT, and passes SIGTERM on' '
	pid=$(run -r1 --bg sh -c "while sleep 0.05; do echo; done" | cut -d" " -f2) &&
	begin -r1 --attach $pid && read a <&7 && kill -INT $! && wait $! && kill -0 $pid &&
	begin -r1 --attach $pid && read a <&7 && kill $! && test_expect_code 143 wait $!
'
test_expect_success 'a lost rank is reported, and the others finish' '
	broker=$(run -nr2 flux getattr broker.pid) && mkfifo in && exec 8<>in &&
	rm out && mkfifo out && { run -r1-2 sh -c "echo \$\$; read go; echo \$go" <in >out 2>err & } &&
	exec 7<out && read a <&7 && read b <&7 && kill -9 $broker && echo went >&8 &&
	test_expect_code 68 wait $! && grep went <&7 && grep "rank 2: " err &&
	is_gone $a && is_gone $b && test_expect_code 68 run -n true
'
test_done
