"""Run and manage jobs in a Flux instance."""

# Each file here is a command, imported only when it is used. It has a function ``main``, or a
# dictionary ``COMMANDS`` of subcommands; a folder holds subcommands too. Docstrings are the help.
