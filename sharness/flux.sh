# What tests of Flux add to sharness. It works with any implementation of that library.

unset FLUX_CONF_DIR FLUX_F58_FORCE_ASCII
export LC_ALL=C.UTF-8

# test_under_flux SIZE [OPTIONS OF flux start]: runs the rest of the script in a new instance.
test_under_flux() {
	[ "$TEST_UNDER_FLUX_ACTIVE" = "$test_script" ] && return
	size=$1
	shift
	cd "$SHARNESS_TEST_DIRECTORY" && rm -rf "$SHARNESS_TRASH_DIRECTORY"
	trap - EXIT
	export TEST_UNDER_FLUX_ACTIVE="$test_script"
	exec timeout -k 30 "${FLUX_TEST_TIMEOUT:-600}" flux start --test-size="$size" "$@" \
		sh "$test_script" ${verbose:+-v} ${immediate:+-i} ${debug:+-d}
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
