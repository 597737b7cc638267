"""The modules that a broker loads, a package each. Private."""
