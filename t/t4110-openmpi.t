#!/bin/sh
test_description="starting under Open MPI's mpirun, through PMIx"
. "$(dirname "$0")/sharness.sh"
. "$test_library/hosts.sh"
skip_all_unless "Open MPI's mpirun.openmpi is not installed" command -v mpirun.openmpi
skip_all_unless "Open MPI's compiler is not installed" command -v mpicc.openmpi
test_in_private_network

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_plm_rsh_agent=/run/hosts/rsh
here() { timeout -k 30 120 mpirun.openmpi --oversubscribe "$@"; }

test_expect_success 'the recipe in the manual makes one instance of four hosts' '
	add_hosts 4 &&
	recipe clusters.md "The workflow" >workflow.sh && chmod +x workflow.sh &&
	recipe clusters.md "Open MPI" >recipe.sh &&
	mkdir bin && ln -s "$(command -v mpirun.openmpi)" bin/mpirun &&
	seq -f host%g 0 3 >hostfile &&
	PATH=$PWD/bin:$PATH timeout -k 30 120 sh recipe.sh &&
	sort hosts.txt | test_cmp hostfile - &&
	prints "sample 100" cat result-100.txt
'
test_expect_success "the exit code comes back, and of Open MPI's variables only the user's stay" '
	test_expect_code 7 here -n 2 --mca btl self,tcp flux start -s2 \
		"flux getattr broker.boot-method; env; flux start flux getattr size; exit 7" >out &&
	grep -x pmix out && grep -x 1 out && grep -x OMPI_MCA_btl=self,tcp out &&
	! grep -E "^(PMIX_|OMPI_COMM_WORLD|OMPI_MCA_(ess|orte|pmix))" out
'
test_expect_success 'an Open MPI program runs across the hosts of an instance that mpirun started' '
	mpicc.openmpi -o ring "$SHARNESS_TEST_DIRECTORY/launch/ring.c" &&
	XDG_CACHE_HOME=$PWD/cache here -H host0,host1 --bind-to none flux start flux run -N2 ./ring >out &&
	prints 2 grep -c "^rank . of 2:.* 1 on node" out
'
test_expect_success 'one copy may start several brokers, but two may not start three' '
	prints 3 here -n 1 flux start -s3 flux getattr size &&
	test_must_fail here -n 2 flux start -s3 true 2>err &&
	grep "test-size is 3, but the launcher started 2 copies" err
'
test_expect_success 'inside a job of another instance, it is mpirun that counts' '
	prints 2 timeout -k 30 120 flux start flux run \
		mpirun.openmpi --oversubscribe --mca pmix ^flux -n 2 flux start flux getattr size
'
test_expect_success 'a copy that cannot start ends the others' '
	patient="flux start -Sbroker.quorum-timeout=inf" &&
	test_expect_code 1 here -n 1 $patient true \
		: -n 1 $patient -c absent.toml true 2>err &&
	grep "absent.toml: No such file" err
'
test_expect_success 'a missing library is named, with the fix' '
	test_must_fail here -n 2 -x FLUX_PMIX_LIBRARY=/nowhere.so flux start true 2>err &&
	grep "offers only PMIx, and /nowhere.so.*set FLUX_PMIX_LIBRARY" err
'
test_done
