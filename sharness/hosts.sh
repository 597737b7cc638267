# Hosts made of namespaces, for tests that need a real network.
#
# test_in_private_network runs the rest of the script in network, host name, mount and process
# namespaces of its own. Nothing in there can reach another machine or clash with another script,
# and all of it, processes included, ends with the script. That takes root.
#
# The script's own host is "front", at 10.77.0.254. Host K is "hostK", at 10.77.0.(K+1).

test_in_private_network() {
	if [ "$TEST_PRIVATE_NETWORK" != "$test_script" ]; then
		skip_all_unless "iproute2 is not installed" command -v ip
		skip_all_unless "network namespaces cannot be made here" unshare -nump --fork --mount-proc \
			sh -c 'ip link add name one type bridge && ip link add name two type veth'
		cd "$SHARNESS_TEST_DIRECTORY" && rm -rf "$SHARNESS_TRASH_DIRECTORY"
		trap - EXIT
		export TEST_PRIVATE_NETWORK="$test_script"
		# The outer shell is process 1 there, and reaps the orphans.
		exec timeout -s KILL --foreground "${FLUX_TEST_TIMEOUT:-600}" \
			unshare -nump --kill-child --mount-proc sh -c 'sh "$@"; exit' - \
			"$test_script" ${verbose:+-v} ${immediate:+-i} ${debug:+-d}
	fi
	[ -d /run/hosts ] && return
	hostname front && mount -t tmpfs tmpfs /run && mkdir /run/hosts /run/tmp &&
		printf '127.0.0.1 localhost\n10.77.0.254 front\n' >/run/hosts/names &&
		mount --bind /run/hosts/names /etc/hosts &&
		ip link set dev lo up && ip link add name switch type bridge &&
		ip address add 10.77.0.254/24 dev switch && ip link set dev switch up || exit 1
	export TMPDIR=/run/tmp
}

# add_hosts N: makes host0 to host(N-1). Each has a $TMPDIR of its own, as compute nodes do, so
# the sockets of one cannot be seen from another.
add_hosts() {
	for host_number_ in $(seq 0 $(($1 - 1))); do
		host_=host$host_number_ host_address_=10.77.0.$((host_number_ + 1))
		echo "$host_address_ $host_" >>/run/hosts/names &&
			unshare -num sh -c "hostname $host_ && mount -t tmpfs tmpfs $TMPDIR &&
				{ sleep infinity >/dev/null 2>&1 & echo \$! >/run/hosts/$host_; }" &&
			ip link add name "$host_" type veth peer name eth0 netns "$(cat "/run/hosts/$host_")" &&
			ip link set dev "$host_" master switch up &&
			on_host "$host_" sh -c "ip link set dev lo up && ip link set dev eth0 up &&
				ip address add $host_address_/24 dev eth0" || return
	done
	# Launchers take this in place of ssh.
	cat >/run/hosts/rsh <<-'EOF' && chmod +x /run/hosts/rsh
		#!/bin/sh
		while [ "${1#-}" != "$1" ]; do shift; done
		pid=$(cat "/run/hosts/$1") && shift && exec nsenter -t "$pid" -n -u -m --wdns="$PWD" sh -c "$*"
	EOF
}

# on_host HOST COMMAND...
on_host() {
	host_pid_=$(cat "/run/hosts/$1") && shift && nsenter -t "$host_pid_" -n -u -m --wdns="$PWD" "$@"
}

# cut_host HOST, restore_host HOST: pulls its cable from the switch, and plugs it in again.
cut_host() { ip link set dev "$1" nomaster; }
restore_host() { ip link set dev "$1" master switch; }

# hosts_config N [TOML]: prints a [bootstrap] table for host0 to host(N-1), and makes its key.
hosts_config() {
	flux keygen "$PWD/hosts.cert" && cat <<-EOF
		[bootstrap]
		curve_cert = "$PWD/hosts.cert"
		default_port = 8050
		default_bind = "tcp://eth0:%p"
		default_connect = "tcp://%h:%p"
		[[bootstrap.hosts]]
		host = "host[0-$(($1 - 1))]"
		$2
	EOF
}

# across_hosts N COMMAND...: MPICH's launcher runs a copy on each of host0 to host(N-1).
across_hosts() {
	host_list_=$(seq -s, -f host%g 0 $(($1 - 1))) && shift &&
		timeout -k 30 120 mpiexec.hydra -launcher rsh -launcher-exec /run/hosts/rsh \
			-hosts "$host_list_" -ppn 1 "$@"
}
