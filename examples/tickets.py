"""A broker module that hands out numbers, each once, to programs on any rank.

Usage:
    flux module load ./tickets.py 100
    flux python -c 'import flux; print(flux.Flux().rpc("tickets.take").get())'
    flux module remove tickets
"""

from flux.brokermod import BrokerModule, event_handler, request_handler


class Tickets(BrokerModule):
    def __init__(self, handle, first="0"):
        super().__init__(handle, first)
        self.first = self.next = int(first)

    @request_handler("take")
    def take(self, message):
        self.handle.respond(message, {"number": self.next})
        self.next += 1

    @event_handler("reset")
    def reset(self, message):
        self.log.info(f"starting again after {self.next - self.first} tickets")
        self.next = self.first
