# Completion of flux for bash. Load it with: eval "$(flux completion bash)"

_flux_complete() {
	local line=${COMP_LINE:0:COMP_POINT}
	local word=${line##*[[:space:]]}
	mapfile -t COMPREPLY < <(flux completion --line="$line" 2>/dev/null)
	# After "--option=" and "directory." the word goes on.
	[[ ${COMPREPLY[0]-} == *[=.] ]] && compopt -o nospace 2>/dev/null
	# Bash replaces only what follows the last "=".
	if [[ $word == *=* && $COMP_WORDBREAKS == *=* ]]; then
		COMPREPLY=("${COMPREPLY[@]#"${word%=*}="}")
	fi
	# Keys are users' text.
	local at
	for at in "${!COMPREPLY[@]}"; do
		printf -v "COMPREPLY[$at]" %q "${COMPREPLY[at]}"
	done
}

complete -o default -o bashdefault -F _flux_complete flux
