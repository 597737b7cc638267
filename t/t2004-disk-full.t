#!/bin/sh
test_description='the disk under the state directory fills up'
. "$(dirname "$0")/sharness.sh"
skip_all_unless 'mount namespaces are needed' unshare -rm mount -t tmpfs none .

# Runs a script with a small file system on ./disk, and these functions for it and its instances.
on_small_disk() {
	mkdir -p disk && { echo ". ./lib.sh" && cat; } >script.sh &&
	timeout -k 30 200 unshare -rm sh -c "mount -t tmpfs -o size=48m none disk && sh -ex script.sh"
}
cat >lib.sh <<'LIB'
instance() { flux start -s2 -Sstatedir=disk/state sh -exc ". ./lib.sh; $1"; }
fill_disk() { ! cat /dev/zero >>disk/filler 2>/dev/null; }
fails_as_full() { if "$@" 2>error; then false; else cat error && grep -q "disk .* is full" error; fi; }
# Commits until the KVS refuses, and notes how many were acknowledged.
fill_kvs() { fails_as_full commit_up_to 1000000 "$1"; }
commit_up_to() {
	flux python -c '
import flux, flux.kvs as kvs, sys
handle = flux.Flux()
for number in range(len(kvs.get_dir(handle).get("bulk", ())), int(sys.argv[1])):
    kvs.put(handle, f"bulk.{number}", f"{number:08}" * int(sys.argv[2]))
    kvs.commit(handle)
    open("acknowledged", "w").write(str(number + 1))' "$@"
}
intact() {
	flux python -c '
import flux, flux.kvs as kvs, sys
count, bulk = int(open("acknowledged").read()), kvs.get_dir(flux.Flux(), "bulk")
assert count and dict(bulk) == {str(n): f"{n:08}" * int(sys.argv[1]) for n in range(count)}' "$1"
}
LIB

test_expect_success 'requests fail clearly, nothing acknowledged is lost, and unlink makes room' '
	on_small_disk <<-\SCRIPT
	instance "fill_kvs 20000; intact 20000"
	instance "
		intact 20000; flux kvs unlink -R bulk
		fill_kvs 20000; flux kvs unlink -R bulk; flux run true
		head -c 10M /dev/zero | flux kvs put -r big=-"
	SCRIPT
'
test_expect_success 'when others fill the disk, shutdown ends, and the jobs go on once there is room' '
	on_small_disk <<-\SCRIPT
	instance "
		flux submit --urgency=hold true >held; flux submit --wait-event=start sleep 300
		commit_up_to 5 10; fill_disk; fill_kvs 10
		fails_as_full flux submit --env=BULK=$(printf %0100000d 0) true
		flux jobs -n | wc -l | grep -x 2"
	rm disk/filler
	instance "intact 10; flux job urgency $(cat held) 16; flux job status $(cat held)"
	SCRIPT
'
test_expect_success 'purging jobs works on a full disk' '
	on_small_disk <<-\SCRIPT
	instance "
		flux submit --cc=1-12 --wait seq 100000
		commit_up_to 5 20000; fill_disk; fill_kvs 20000; flux job purge --force --num-limit=0
		intact 20000; flux run seq 200000 | tail -1 | grep 200000"
	SCRIPT
'
test_expect_success 'after a crash, an instance starts on a disk that is still full, to purge' '
	on_small_disk <<-\SCRIPT
	! instance "
		flux submit --cc=1-12 --wait seq 100000; flux submit --wait-event=start sleep 300
		commit_up_to 5 20000; fill_disk; fill_kvs 20000; kill -9 \$(flux getattr broker.pid)"
	fill_disk
	instance "intact 20000; flux job purge --force --num-limit=0; flux run true"
	fill_disk
	instance "intact 20000"
	SCRIPT
'
test_done
