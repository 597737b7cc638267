#!/bin/sh
test_description='completion, in real shells on a terminal'
. "$(dirname "$0")/sharness.sh"
skip_all_unless 'zsh is needed' command -v zsh
test_under_flux 1

# completed SHELL SETUP LINE...: types each line and a tab, and prints what flux is then given.
completed() {
	timeout 100 python3 - "$@" <<-'PYTHON'
	import os, pty, re, sys

	shell, setup, *lines = sys.argv[1:]
	pid, terminal = pty.fork()
	if not pid:
	    os.execvp(shell.split()[0], shell.split())

	def enter(keys):
	    os.write(terminal, keys.encode() + b"\n")
	    shown = b""
	    while not (found := re.search(rb"<<([^%]*?)>>", shown)):
	        shown += os.read(terminal, 4096)
	    return found[1].decode()

	enter(setup + """; show() { printf '<<%s>>\\n' "$*"; }; show""")
	for line in lines:
	    # Control-A goes to the start of the line.
	    print(enter(f"{line}\t\x01show "))
	PYTHON
}

test_expect_success 'a job and some keys' '
	id=$(FLUX_F58_FORCE_ASCII=1 flux submit --urgency=hold true) &&
	flux kvs put "results.a b;c=1" && touch datafile &&
	printf "%s\n" "flux submit" "flux kvs get --from-version=" "flux start --test-exit-mode=leader" \
		"flux cancel $id" "flux kvs get results.a b;c" "flux run cat datafile" >expected
'
complete_in() {
	FLUX_F58_FORCE_ASCII=1 TERM=xterm HOME=$PWD completed "$1" "$2" "flux subm" \
		"flux kvs get --from" "flux start --test-exit-mode=l" "flux cancel " \
		"$(printf 'flux kvs get resu\t')" "flux run cat dataf" >actual && test_cmp expected actual
}
test_expect_success 'bash' '
	complete_in "bash --norc -i" "eval \"\$(flux completion bash)\""
'
test_expect_success 'zsh' '
	complete_in "zsh -f -i" "bindkey -e; autoload compinit; compinit -u; eval \"\$(flux completion zsh)\""
'
test_done
