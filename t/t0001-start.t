#!/bin/sh
test_description='starting and ending an instance'
. "$(dirname "$0")/sharness.sh"

start() { timeout -k 30 120 flux start "$@"; }

test_expect_success 'the exit code is that of the initial program' '
	start true &&
	test_expect_code 7 start sh -c "exit 7" &&
	test_expect_code 7 start -s3 "exit 7" &&
	test_expect_code 137 start -s2 sh -c "kill -9 \$\$"
'
test_expect_success 'a job runs on every broker of a deep tree' '
	start -s7 -Stbon.topo=kary:2 flux run -N7 printenv FLUX_URI >uris &&
	test "$(sort -u uris | wc -l)" = 7
'
test_done
