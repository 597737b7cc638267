"""Our release, and the release of flux-core whose behaviour we implement."""

RELEASE = "0.1.0"
FLUX_LEVEL = "0.88.0"
# Tools compare the start of this with flux-core's releases.
VERSION = f"{FLUX_LEVEL}+pureflux.{RELEASE}"
