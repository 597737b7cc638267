# Completion of flux for zsh. Load it, after compinit, with: eval "$(flux completion zsh)"

_flux_complete() {
	local -a found
	found=(${(f)"$(flux completion --line="${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
	if (( ! $#found )); then
		compset -P '*='
		_files
		return
	fi
	# After "--option=" and "directory." the word goes on.
	compadd -S '' -- ${(M)found:#*[=.]}
	compadd -- ${found:#*[=.]}
	return 0
}

compdef _flux_complete flux
