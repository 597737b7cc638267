"""How a new broker learns its rank and finds the others. Read ``bootstrap`` first."""
