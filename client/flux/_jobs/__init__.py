"""The formats that describe a job, shared by clients and modules. Private."""
