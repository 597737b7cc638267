#!/bin/sh
test_description='ssh:// URIs, through a real sshd'
. "$(dirname "$0")/sharness.sh"
. "$test_library/hosts.sh"
skip_all_unless "OpenSSH is not installed" sh -c 'which sshd && which ssh'
test_in_private_network

# The login prints something first, as people's start-up files do.
start_sshd() {
	ssh-keygen -q -t ed25519 -N '' -f host-key && ssh-keygen -q -t ed25519 -N '' -f user-key &&
		mkdir /run/sshd && cat >sshd.conf <<-EOF &&
			Port 22
			Port 2222
			HostKey "$PWD/host-key"
			AuthorizedKeysFile "$PWD/user-key.pub"
			PasswordAuthentication no
			StrictModes no
			PidFile none
			ForceCommand printf 'Welcome.\nNo newline'; eval "\$SSH_ORIGINAL_COMMAND"
		EOF
		on_host host0 "$(command -v sshd)" -f "$PWD/sshd.conf" -E "$PWD/sshd.log" &&
		echo "* $(cat host-key.pub)" >known && mkdir bin && cat >bin/ssh <<-EOF &&
			#!/bin/sh
			exec $(command -v ssh) -F none -i "$PWD/user-key" -o 'UserKnownHostsFile="$PWD/known"' \
				-o BatchMode=yes -o KexAlgorithms=curve25519-sha256 "\$@"
		EOF
		chmod +x bin/ssh && PATH=$PWD/bin:$PATH &&
		# sshd goes into the background before it listens.
		ssh -o ConnectionAttempts=30 host0 true
}
logins() { grep -c "^Accepted" sshd.log; }
remotely() { FLUX_URI=$uri timeout 120 "$@"; }

# A shell would make something quite different of this path.
awkward="$TMPDIR/a b'\";\$(echo x)#?%41*"

test_expect_success 'an instance runs on a host with an sshd' '
	add_hosts 1 && start_sshd &&
	keep_instance far on_host host0 flux start -s2 --rundir="$awkward" &&
	uri=$(cat far.uri) && test ! -e "$awkward"
'
test_expect_success 'commands reach it, and its path stays a path' '
	prints host0 remotely flux run hostname &&
	prints "$awkward" remotely flux getattr rundir
'
test_expect_success 'binary input and output go through whole' '
	head -c 3000000 /dev/urandom >bytes && remotely flux run cat <bytes >back && cmp bytes back
'
test_expect_success 'Python reaches it, by user and port, and leaves no ssh behind' '
	cat >client.py <<-\EOT &&
		import sys, flux, psutil
		with flux.Flux(sys.argv[1].replace("host0", "root@host0:2222")) as handle:
		    print(handle.attr_get("size"))
		    (ssh,) = psutil.Process().children()
		ssh.wait(60)
	EOT
	prints 2 flux python client.py "$uri"
'
test_expect_success 'FLUX_SSH names another ssh' '
	mv bin/ssh my-ssh && export FLUX_SSH=$PWD/my-ssh && hash -r &&
	prints 2 remotely flux getattr size
'
test_expect_success 'all the commands under flux proxy share one login' '
	cat >many <<-\EOT &&
		for k in $(seq 12); do flux getattr size & done | sort -u
		flux run cat <bytes | cmp - bytes && echo $FLUX_PROXY_REMOTE
	EOT
	before=$(logins) &&
	timeout 120 flux proxy "$uri" sh many >out && prints "2 host0" xargs <out &&
	prints $((before + 1)) logins
'
test_expect_success 'each way to fail is one line that names the cause' '
	refused "on host0: broker socket /none was not found" env FLUX_URI=ssh://host0/none flux getattr size &&
	refused "Connection refused" env FLUX_URI=ssh://host0:9/none flux getattr size &&
	refused "/no/flux" env FLUX_SSH_RCMD=/no/flux FLUX_URI="$uri" flux getattr size &&
	refused "/no/ssh" env FLUX_SSH=/no/ssh FLUX_URI="$uri" flux getattr size &&
	refused "is not .USER@.HOST" env FLUX_URI=ssh://-oProxyCommand=x/none flux getattr size
'
test_expect_success 'the end of the instance hangs a proxy up' '
	test_expect_code 129 timeout 120 flux proxy "$uri" sh -c "flux shutdown && exec sleep 300" 2>err &&
	grep "lost the connection" err &&
	test_expect_code 129 wait $kept &&
	ls -A "$TMPDIR" >left && test_must_be_empty left
'
test_done
