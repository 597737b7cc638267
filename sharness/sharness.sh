# A small test library with the functions of sharness, and TAP output. POSIX shell.
#
# A script sets test_description, sources this file, makes its tests and calls test_done. It runs
# in an empty directory, which is kept when a test fails.
#
# Options: -v shows what tests print, -i stops at the first failure, -d keeps the directory.

verbose='' immediate='' debug=''
for option; do
	case $option in
	-v | --verbose) verbose=t ;;
	-i | --immediate) immediate=t ;;
	-d | --debug) debug=t ;;
	*) echo "unknown option $option" >&2 && exit 1 ;;
	esac
done

SHARNESS_TEST_DIRECTORY=$(cd "$(dirname "$0")" && pwd)
SHARNESS_TRASH_DIRECTORY="$SHARNESS_TEST_DIRECTORY/trash-directory.$(basename "$0" .t)"
export SHARNESS_TEST_DIRECTORY SHARNESS_TRASH_DIRECTORY
rm -rf "$SHARNESS_TRASH_DIRECTORY"
mkdir "$SHARNESS_TRASH_DIRECTORY" && cd "$SHARNESS_TRASH_DIRECTORY" || exit 1

test_count=0 test_failures=0 test_prereqs=' ' test_log="$SHARNESS_TRASH_DIRECTORY.log"
trap 'echo "Bail out! The script ended before test_done."' EXIT

test_set_prereq() { test_prereqs="$test_prereqs$1 "; }

# test_have_prereq A,!B: A is set and B is not.
test_have_prereq() {
	for test_name_ in $(echo "$1" | tr , ' '); do
		case $test_prereqs in
		*" ${test_name_#!} "*) [ "$test_name_" = "${test_name_#!}" ] || return 1 ;;
		*) [ "$test_name_" != "${test_name_#!}" ] || return 1 ;;
		esac
	done
}

test_when_finished() { test_cleanup="{ $*
} || test_status=1; $test_cleanup"; }

test_eval_() { eval "$1" </dev/null >>"$test_log" 2>&1; }

# Runs [PREREQ] NAME BODY, and sets test_title and test_status. False when it was skipped.
test_run_() {
	test_count=$((test_count + 1))
	if [ $# = 3 ]; then
		if ! test_have_prereq "$1"; then
			echo "ok $test_count # skip $2 (missing $1)"
			return 1
		fi
		shift
	fi
	test_title="$test_count - $1" test_body=$2 test_cleanup=:
	: >"$test_log"
	test_eval_ "$test_body"
	test_status=$?
	test_eval_ "$test_cleanup"
	[ -z "$verbose" ] || sed 's/^/# /' "$test_log"
}

test_fail_() {
	test_failures=$((test_failures + 1))
	echo "not ok $test_title"
	{ printf '%s\n' "$test_body" && tail -n 40 "$test_log"; } | sed 's/^/#	/' >&2
	[ -z "$immediate" ] || test_done
}

test_expect_success() {
	test_run_ "$@" || return 0
	if [ "$test_status" = 0 ]; then echo "ok $test_title"; else test_fail_; fi
}

# A known breakage. It fails the script once it works, so that it gets promoted.
test_expect_failure() {
	test_run_ "$@" || return 0
	if [ "$test_status" = 0 ]; then test_fail_; else echo "not ok $test_title # TODO known"; fi
}

test_expect_code() {
	test_wanted_=$1
	shift
	"$@"
	test_got_=$?
	[ "$test_got_" = "$test_wanted_" ] && return 0
	echo "exit code $test_got_, not $test_wanted_: $*" >&2
	return 1
}

# Dying of a signal, or not being found, is not the failure that a test means.
test_might_fail() {
	"$@"
	test_got_=$?
	[ "$test_got_" != 127 ] && [ "$test_got_" -le 129 ] && return 0
	echo "exit code $test_got_: $*" >&2
	return 1
}

test_must_fail() {
	test_might_fail "$@" || return 1
	[ "$test_got_" != 0 ] && return 0
	echo "succeeded: $*" >&2
	return 1
}

test_cmp() { diff -u "$@"; }
test_must_be_empty() { test_cmp /dev/null "$1"; }
test_path_is_file() { [ -f "$1" ] || ! echo "no file $1"; }
test_path_is_dir() { [ -d "$1" ] || ! echo "no directory $1"; }
test_path_is_missing() { [ ! -e "$1" ] || ! echo "$1 exists"; }
test_debug() { [ -z "$debug" ] || eval "$1"; }

test_done() {
	trap - EXIT
	rm -f "$test_log"
	echo "1..$test_count${skip_all:+ # SKIP $skip_all}"
	[ "$test_failures" = 0 ] || exit 1
	cd "$SHARNESS_TEST_DIRECTORY" || exit 1
	[ -n "$debug" ] || rm -rf "$SHARNESS_TRASH_DIRECTORY"
	exit 0
}
