"""What flows to and from the tasks: output, input and PMI. Read ``streams`` first."""
