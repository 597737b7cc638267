#!/bin/sh
test_description='a campaign outlasts the Slurm allocations that it runs in'
. "$(dirname "$0")/sharness.sh"
. "$test_library/hosts.sh"
. "$test_library/slurm.sh"
skip_all_without_slurm
test_in_private_network

# allocation COMMAND...: a batch job of two nodes that runs COMMAND in an instance. Prints its id.
allocation() {
	sbatch --parsable --nodes=2 --exclusive --output=slurm-%j.out --wrap \
		"srun --ntasks-per-node=1 --cpu-bind=none --mpi=pmi2 flux start -Sstatedir=$PWD/state $*"
}
# await CONDITION: neither Slurm nor a task's file has an event to wait for.
await() { timeout 120 sh -c "until $1; do sleep 0.1; done"; }

test_expect_success 'a Slurm of two nodes starts' '
	add_hosts 2 && start_slurm 2
'
test_expect_success 'four stages are written, each of which waits for the one before' '
	cat >task.sh <<-\EOF &&
		trap "sleep 1 && echo $1 >>saved; exit 1" TERM
		if [ ! -e go-${1%.*} ]; then
			sleep 300 &
			touch waiting-$1
			while :; do wait; done # Slurm may signal the child a moment before its shell.
		fi
		echo $1 >>completed
	EOF
	cat >submit.sh <<-\EOF
		for stage in 1 2 3 4; do
			ids=$(flux submit --cc=1-2 -xN1 --requeue $after sh task.sh $stage.{cc})
			after=$(printf -- "--dependency=afterok:%s " $ids)
		done
		touch submitted
		flux queue drain
	EOF
'
for stage in 1 2 3; do
	test_expect_success "scancel comes during stage $stage, whose tasks save their work" '
		if [ $stage = 1 ]; then job=$(allocation sh submit.sh); else job=$(allocation flux queue drain); fi &&
		await "[ -e submitted ] && [ -e waiting-$stage.1 ] && [ -e waiting-$stage.2 ]" &&
		scancel $job &&
		await "[ -z \"\$(squeue -h)\" ]" &&
		cat slurm-$job.out &&
		grep "with $((10 - 2 * stage)) jobs kept in .* and 0 ended" slurm-$job.out &&
		prints 2 grep -c "^$stage" saved &&
		touch go-$stage
	'
done
test_expect_success 'the last allocation finishes it, with every job completed once' '
	touch go-4 &&
	job=$(allocation "sh -c \"flux queue drain; flux jobs -a -no {result}:{retries_used} >results\"") &&
	await "[ -z \"\$(squeue -h)\" ]" &&
	prints "1.1 1.2 2.1 2.2 3.1 3.2 4.1 4.2" sh -c "sort completed | xargs" &&
	prints 8 grep -cx COMPLETED:0 results
'
test_done
