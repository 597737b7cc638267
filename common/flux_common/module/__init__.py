"""What the modules that run inside a broker's loop are written with. Private.

Read ``base`` first: it has the class that every module extends. ``handlers`` has the decorators
that make a method answer a topic, ``turn`` says when work is done, and ``seams`` lists all that a
module may touch outside itself.
"""

from flux_common.module.base import Module as Module
from flux_common.module.base import Subscription as Subscription
from flux_common.module.handlers import LATER as LATER
from flux_common.module.handlers import Request as Request
from flux_common.module.handlers import event as event
from flux_common.module.handlers import request as request
from flux_common.module.handlers import stream as stream
from flux_common.module.seams import Helper as Helper
from flux_common.module.seams import Host as Host
from flux_common.module.seams import Machine as Machine
from flux_common.module.seams import Worker as Worker
from flux_common.module.turn import Stage as Stage
from flux_common.module.turn import Turn as Turn
