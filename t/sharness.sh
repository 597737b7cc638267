# Every test script sources this. SHARNESS_LIBRARY names another implementation of sharness.

test_script="$(cd "$(dirname "$0")" && pwd)/$(basename "$0")"
test_library="$(dirname "$test_script")/../sharness"
. "${SHARNESS_LIBRARY:-$test_library/sharness.sh}"
. "$test_library/flux.sh"
