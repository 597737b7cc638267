"""What users may ask of the jobs that have been let in. Read ``control.py`` first."""
