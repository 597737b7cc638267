import flux
from flux_cmd.display.id_spelling import respelt_attribute
from flux_cmd.display.terminal import shown_value
from flux_common.options import argument


def main(name: str = argument("NAME")) -> None:
    """Print an attribute of the local broker.

    Example: flux getattr size
    """
    print(shown_value(respelt_attribute(name, flux.Flux().attr_get(name))))
