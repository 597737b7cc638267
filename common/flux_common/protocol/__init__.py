"""The messages between the parts of Flux, with a file for each conversation.

``wire`` is the envelope that all of them travel in, so read it first. ``messages`` has what is
needed to send and receive a message that is a class. All of it is private, and may change.
"""
