"""The records of jobs, their index, and purging them. Read ``requests.py`` first."""
