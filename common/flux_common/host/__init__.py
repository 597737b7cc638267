"""What our processes need of the node that they run on: its hardware, files and other processes.

The files do not depend on each other. ``reading.py``, for users' files, is the most used.
"""
