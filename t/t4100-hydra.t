#!/bin/sh
test_description="starting under MPICH's mpiexec, on eight hosts"
. "$(dirname "$0")/sharness.sh"
. "$test_library/hosts.sh"
skip_all_unless "MPICH's mpiexec.hydra is not installed" command -v mpiexec.hydra
test_in_private_network

here() { timeout -k 30 120 mpiexec.hydra "$@"; }

# unreachable OPTIONS: starts two brokers that meet in PMI, but cannot connect. One time limit is
# for both, so it is raised until it covers the first.
unreachable() {
	for limit in 1 4 16 48; do
		test_must_fail across_hosts 2 flux start "$@" -Sbroker.quorum-timeout=${limit}s true 2>err ||
			return
		grep -q "in PMI" err || return 0
	done
}

test_expect_success 'eight hosts make one instance over TCP' '
	add_hosts 8 &&
	keep_instance eight across_hosts 8 flux start -Stbon.topo=kary:2 &&
	leader=$(flux uri --local "$(cat eight.uri)") &&
	on_host host0 env FLUX_URI="$leader" flux run -N8 hostname >out &&
	prints "$(seq -f host%g 0 7)" sort out &&
	on_host host0 env FLUX_URI="$leader" flux getattr tbon.endpoint >endpoint &&
	grep "^tcp://10.77.0.1:" endpoint
'
test_expect_success 'flux shutdown ends it, and leaves no file on any host' '
	on_host host0 flux shutdown "$leader" &&
	test_expect_code 129 wait $kept &&
	for k in $(seq 0 7); do on_host host$k ls -A "$TMPDIR"; done >left && test_must_be_empty left
'
test_expect_success 'the recipe in the manual works' '
	recipe clusters.md "The workflow" >workflow.sh && chmod +x workflow.sh &&
	recipe clusters.md MPICH >recipe.sh &&
	mkdir bin && ln -s "$(command -v mpiexec.hydra)" bin/mpiexec &&
	ln -s "$(command -v hydra_pmi_proxy)" bin &&
	seq -f host%g 0 3 >hostfile &&
	PATH=$PWD/bin:$PATH HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=/run/hosts/rsh \
		timeout -k 30 120 sh recipe.sh &&
	sort hosts.txt | test_cmp hostfile - &&
	prints "sample 100" cat result-100.txt
'
test_expect_success 'copies on one host use no TCP, and -s may repeat their number' '
	here -n 3 flux start -s3 "flux getattr tbon.endpoint; flux getattr size; env" >out &&
	prints 1 grep -c ^ipc:// out && grep -x 3 out &&
	! grep -E "^(PMI_|HYDI_|MPI_LOCAL|MPIR_CVAR_CH3_INTERFACE)" out
'
test_expect_success 'one copy may start several brokers' '
	prints 3 here -n 1 flux start -s3 flux getattr size
'
test_expect_success 'any other number is an error that names both' '
	test_must_fail here -n 2 flux start -s3 true 2>err &&
	grep "test-size is 3, but the launcher started 2 copies" err
'
test_expect_success 'PMI on a port works too' '
	prints 2 here -pmi-port -n 2 flux start flux getattr size
'
test_expect_success 'a copy that never comes ends the start' '
	test_might_fail here -n 1 flux start -Sbroker.quorum-timeout=0.3s true : -n 1 sleep 300 2>err &&
	grep "rank 0 waited 0.3s in PMI for the rest of the launcher.s 2 copies" err
'
test_expect_success 'a failure of rank 0 alone ends the other copies, without their waiting' '
	refused "not a tty" mpiexec.hydra -n 3 flux start &&
	refused "hostfile" mpiexec.hydra -n 3 flux start -Stbon.topo=kary:1 -Sstatedir=hostfile/x true
'
test_expect_success 'so does a copy that cannot read its configuration, or make its rundir' '
	patient="flux start -Sbroker.quorum-timeout=inf -Stbon.topo=kary:1" &&
	refused absent.toml mpiexec.hydra -n 1 $patient -c absent.toml true : -n 2 $patient true &&
	refused hostfile/x mpiexec.hydra -n 1 $patient true : -n 1 $patient --rundir=hostfile/x true \
		: -n 1 $patient true
'
test_expect_success 'the interface hint chooses the network; a wrong one is explained' '
	on_host host0 sh -c "ip link add name ib0 up type veth && ip address add 10.88.0.1/24 dev ib0 &&
		ip link set dev veth0 up" &&
	across_hosts 2 flux start -Stbon.interface-hint=10.77.0.0/16 flux getattr tbon.endpoint >out &&
	grep "^tcp://10.77.0.1:" out &&
	unreachable -Stbon.interface-hint=ib0 &&
	grep "rank 1 (host1) did not join at tcp://10.88.0.1:" err &&
	test_must_fail across_hosts 2 flux start -Stbon.interface-hint=lo true 2>err &&
	grep "other hosts cannot reach host0 at 127.0.0.1" err &&
	test_must_fail across_hosts 2 flux start -Stbon.interface-hint=eth9 true 2>err &&
	grep "eth9 matches nothing on host0, which has .*eth0 (10.77.0.1)" err
'
test_expect_success 'the default route comes first, and a name that means loopback is passed over' '
	on_host host0 ip route add default via 10.88.0.2 &&
	unreachable -v &&
	grep "listening at tcp://10.88.0.1:" err &&
	on_host host0 ip link delete dev ib0 &&
	echo "127.0.1.1 host0" >loopback-name && cat /etc/hosts | grep -v host0 >>loopback-name &&
	on_host host0 mount --bind loopback-name /etc/hosts &&
	across_hosts 2 flux start -Stbon.interface-hint=hostname flux getattr tbon.endpoint >out &&
	grep "^tcp://10.77.0.1:" out
'
test_done
