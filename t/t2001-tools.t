#!/bin/sh
test_description='attributes, the log, events, ping, env and python'
. "$(dirname "$0")/sharness.sh"
test_under_flux 2

test_expect_success 'attributes are read, set and listed' '
	prints 2 flux getattr size && flux setattr log-stderr-level 2 &&
	flux lsattr -v | grep "^log-stderr-level  *2$" &&
	refused "^flux-getattr: nope: No such file" flux getattr nope &&
	refused "may not be updated" flux setattr rank 3 &&
	refused "syslog level" flux setattr log-level high
'
test_expect_success 'logger writes what dmesg reads' '
	flux dmesg --clear && flux logger -n me -s warning two words &&
	printf "a\r\n\033[2Jb\n" | flux logger && flux dmesg --read-clear | cut -d" " -f2- >log &&
	prints "me.warning[0]: two words
logger.notice[0]: a
logger.notice[0]: \x1b[2Jb" cat log &&
	test -z "$(flux dmesg)" && refused "invalid severity" flux logger -s loud x
'
test_expect_success 'dmesg follows, and ends quietly when its reader has gone' '
	flux logger first && mkfifo entries && { flux dmesg -fH >entries 2>errors & } &&
	{ read first && flux logger second && read second; } <entries && flux logger third &&
	test_expect_code 141 wait $! && test ! -s errors &&
	echo "$first" | grep "^\[[A-Z][a-z]*[0-9]* [0-9:]*\] logger.notice\[0\]: first" &&
	echo "$second" | grep ": second$"
'
test_expect_success 'an event reaches a subscriber on another rank' '
	mkfifo events && { flux exec -nr1 flux event sub -c2 heartbeat.none stage. >events & } &&
	subscriber=$! && exec 7<events &&
	{ while flux event pub stage.x "{\"a\":" "1}"; do :; done & } && read event <&7 && kill $! &&
	flux event pub -sr stage.y text | grep "^seq=[0-9]*$" && wait $subscriber &&
	test "$event" = "$(printf "stage.x\t{\"a\":1}")" && refused JSON flux event pub stage.z text
'
test_expect_success 'ping reaches ranks, hosts and services' '
	flux ping -c3 -i0 -p1K 1 >out && test $(grep -c "^1!broker.ping pad=1024 seq=" out) = 3 &&
	flux ping -c2 -i0 -bu "1!rexec" | grep "^1!rexec.ping pad=0 userid=$(id -u) .*seq=1" &&
	flux ping -c1 $(flux getattr hostname) | grep "^0!broker.ping" &&
	refused "nosuch.ping: No service" flux ping nosuch && refused "9!broker.ping" flux ping 9
'
test_expect_success 'env quotes what it prints, and runs commands' '
	odd="a\"b\$c\`d\\" && eval "$(FLUX_KVS_NAMESPACE=$odd flux env | sed s/FLUX_KVS_/GOT_/)" &&
	test "$GOT_NAMESPACE" = "$odd" && prints 1 flux env X=1 printenv X
'
test_expect_success 'python gets all its arguments, and finds the bindings' '
	prints "0 -h --help" flux python -c \
		"import flux, sys; print(flux.Flux().get_rank(), *sys.argv[1:])" -h --help &&
	test -f "$(flux python --get-path)/flux/__init__.py"
'
test_expect_success 'version works with a broker, without one, and with a dead one' '
	flux version | grep "^broker:.*0\.88\.0" && FLUX_URI= flux --version | grep "^commands:" &&
	FLUX_URI=local://$PWD/none flux version | grep "^broker:.*unknown"
'
test_expect_success '--parent and --root leave nested instances' '
	prints "2 1 0" flux alloc -n1 flux alloc -n1 sh -c "echo \$(flux getattr instance-level) \
		\$(flux -p getattr instance-level) \$(flux --root getattr instance-level)"
'
test_expect_success 'a mistyped attribute is refused at the start, and one of your own is not' '
	refused "did you mean statedir?" flux start -Sstate-dir=state true &&
	prints 7 timeout 60 flux start -Sstage=7 flux getattr stage
'
test_done
