"""The options and arguments that the subcommands of ``flux kvs`` share."""

from flux_common.options import option

NAMESPACE = option("-N --namespace=NAME", "By default FLUX_KVS_NAMESPACE, or primary.")
WAITCREATE = option("-W --waitcreate", "Wait for the key to exist.")
SEQUENCE = option("-s --sequence", "Print the version of the KVS.")
