# What tests of Flux add to sharness. It works with any implementation of that library.

unset FLUX_CONF_DIR FLUX_F58_FORCE_ASCII
export LC_ALL=C.UTF-8

# test_under_flux SIZE [full|system] [OPTIONS OF flux start]: runs the rest of the script in a new
# instance. A system instance boots from a configuration, on the hosts fake0, fake1, ... of one
# core each. TEST_UNDER_FLUX_QUORUM, _TOPO, _START_MODE, _EXIT_MODE and _EXIT_TIMEOUT set those.
test_under_flux() {
	[ "$TEST_UNDER_FLUX_ACTIVE" = "$test_script" ] && return
	size=$1
	shift
	case $1 in
	full) shift ;;
	system)
		shift
		site=$(mktemp -d) && system_config "$site" "fake[0-$((size - 1))]" || exit 1
		set -- -c "$site/conf" --test-rundir="$site" --test-rundir-cleanup "$@"
		;;
	esac
	cd "$SHARNESS_TEST_DIRECTORY" && rm -rf "$SHARNESS_TRASH_DIRECTORY"
	trap - EXIT
	export TEST_UNDER_FLUX_ACTIVE="$test_script"
	exec timeout -k 30 "${FLUX_TEST_TIMEOUT:-600}" flux start --test-size="$size" \
		${TEST_UNDER_FLUX_QUORUM:+"-Sbroker.quorum=$TEST_UNDER_FLUX_QUORUM"} \
		${TEST_UNDER_FLUX_TOPO:+"-Stbon.topo=$TEST_UNDER_FLUX_TOPO"} \
		${TEST_UNDER_FLUX_START_MODE:+"--test-start-mode=$TEST_UNDER_FLUX_START_MODE"} \
		${TEST_UNDER_FLUX_EXIT_MODE:+"--test-exit-mode=$TEST_UNDER_FLUX_EXIT_MODE"} \
		${TEST_UNDER_FLUX_EXIT_TIMEOUT:+"--test-exit-timeout=$TEST_UNDER_FLUX_EXIT_TIMEOUT"} \
		"$@" sh "$test_script" ${verbose:+-v} ${immediate:+-i} ${debug:+-d}
}

# system_config DIRECTORY HOSTLIST: writes DIRECTORY/conf, for brokers that all run on this host.
system_config() {
	mkdir "$1/conf" && flux keygen "$1/cert" && cat >"$1/conf/site.toml" <<-EOF
		[bootstrap]
		curve_cert = "$1/cert"
		default_bind = "ipc://$1/tbon-%h"
		default_connect = "ipc://$1/tbon-%h"
		hosts = [{ host = "$2" }]
		[resource]
		noverify = true
		config = [{ hosts = "$2", cores = "0" }]
	EOF
}

# skip_all_unless REASON COMMAND...: skips the script when COMMAND fails. With
# FLUX_TEST_REQUIRE_ALL set, as in CI, it fails the script.
skip_all_unless() {
	reason=$1
	shift
	"$@" >/dev/null 2>&1 && return
	if [ -n "$FLUX_TEST_REQUIRE_ALL" ]; then
		test_expect_success "not skipped: $reason" false
	else
		skip_all=$reason
	fi
	test_done
}

# prints EXPECTED COMMAND...: COMMAND succeeds, and prints just that.
prints() {
	printf '%s\n' "$1" >.expected
	shift
	"$@" >.actual && test_cmp .expected .actual
}

# refused PATTERN COMMAND...: COMMAND fails with one line on standard error, which matches.
refused() {
	pattern=$1
	shift
	test_must_fail timeout 60 "$@" 2>.error &&
		cat .error && [ "$(wc -l <.error)" = 1 ] && grep -q -e "$pattern" .error
}

# is_gone PID: waits for a process that is not our child to end.
is_gone() {
	python3 -c '
import psutil, sys, time
try:
    process = psutil.Process(int(sys.argv[1]))
    deadline = time.monotonic() + 30
    while process.status() != psutil.STATUS_ZOMBIE:
        if time.monotonic() > deadline:
            sys.exit(f"{process} is still alive")
        psutil.wait_procs([process], 0.1)
except psutil.NoSuchProcess:
    pass' "$1"
}

# keep_instance NAME COMMAND...: COMMAND, a flux start but for its program, runs in the background.
# Once it is up, the file NAME.uri has its remote URI. $kept is the process to wait for.
keep_instance() {
	kept_name_=$1
	shift
	rm -f "$kept_name_.fifo" && mkfifo "$kept_name_.fifo" || return
	{
		"$@" sh -c 'echo "ssh://$(hostname)${FLUX_URI#local://}" >"$0"; exec sleep 600' \
			"$PWD/$kept_name_.fifo" >"$kept_name_.log" 2>&1 </dev/null
		kept_code_=$?
		: 1<>"$kept_name_.fifo"
		exit $kept_code_
	} &
	kept=$!
	timeout 120 cat "$kept_name_.fifo" >"$kept_name_.uri"
	[ -s "$kept_name_.uri" ] || ! cat "$kept_name_.log"
}

# recipe PAGE HEADING: prints the first block of code under that heading of a page in docs/.
recipe() {
	awk -v heading="$2" '
		/^#+ / && !fenced { title = $0; sub(/^#+ /, "", title); found = title == heading }
		/^```/ { if (fenced && found) exit; fenced = !fenced; next }
		fenced && found { print; printed = 1 }
		END { exit !printed }' "$test_library/../docs/$1"
}
