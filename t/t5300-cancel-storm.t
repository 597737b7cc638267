#!/bin/sh
test_description='a storm of canceled jobs on 16,384 nodes holds up nothing'
. "$(dirname "$0")/sharness.sh"

export TEST_UNDER_FLUX_QUORUM=1 TEST_UNDER_FLUX_START_MODE=leader TEST_UNDER_FLUX_EXIT_TIMEOUT=0
test_under_flux 16384 system

submit() { flux submit --quiet --exclusive --setattr=exec.test.run_duration="$@" true; }
count() { flux jobs -n -c 0 "$@" | wc -l; }

test_expect_success 'the machine has two queues, and 64 cores and 4 GPUs on each node' '
	flux module remove -f sched-simple &&
	flux config load <<-EOF &&
		resource.config = [
			{ hosts = "fake[0-16383]", cores = "0-63", gpus = "0-3" },
			{ hosts = "fake[0-9999]", properties = ["compute"] },
			{ hosts = "fake[10000-16383]", properties = ["test"] },
		]
		queues.compute.requires = ["compute"]
		queues.test.requires = ["test"]
	EOF
	flux module reload -f resource noverify monitor-force-up &&
	flux module load sched-simple &&
	flux queue start --all &&
	prints "16384 Nodes, 1048576 Cores, 65536 GPUs" flux resource info -s up
'
test_expect_success 'jobs wait for the drained nodes of one queue' '
	flux resource drain "fake[10000-16383]" &&
	submit 10ms --cc=1-100 -N4 --queue=test
'
test_expect_success 'of 10,000 jobs that name one host, one runs' '
	submit 1h --cc=1-10000 -N1 --queue=compute --requires=host:fake1005 &&
	prints fake1005 flux jobs -no {nodelist} --filter=running
'
test_expect_success 'other jobs pass them' '
	submit 10ms --wait --cc=1-100 -N4 --queue=compute &&
	test "$(count --queue=compute)" = 10000
'
test_expect_success 'they are all canceled, and ordinary jobs run' '
	flux cancel $(flux jobs -n -c 0 --queue=compute -o {id}) &&
	submit 10ms --wait --cc=1-100 -N4 --queue=compute &&
	test "$(count --queue=compute)" = 0 &&
	prints 0 flux resource list -s allocated -no {ncores}
'
test_expect_success 'the blocked jobs run once their nodes are back' '
	test "$(count --queue=test --filter=pending)" = 100 &&
	flux resource undrain 10000-16383 &&
	flux queue drain &&
	test "$(count --queue=test --filter=completed)" = 100
'
test_expect_success 'rank 0 stayed below 300 MB' '
	test "$(awk "/VmHWM/ { print \$2 }" /proc/$(flux getattr broker.pid)/status)" -lt 300000
'
test_done
