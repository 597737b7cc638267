"""The real broker, modules and launcher, in a world whose every choice comes from one seed.

world          the virtual clock, and an event loop for each simulated process
network        connections that behave as ZeroMQ's do, and can be held up or broken
machine        what modules touch outside themselves: clock, storage thread, launcher
launcher       a launcher's process: the real logic, on a simulated loop
kernel         what that logic asks of Linux: pipes, files, spawning, signals
tasks          processes that follow a job's script
allocation     the brokers of one instance
client         a connection to a broker
users          the work: jobs, watchers, cancels, commits, events
administrator  drains, the queue's switch, the journal
faults         what goes wrong
throwing       exceptions, planted in the real modules and launcher
invariants     what must hold all the same
scenario       one seed, from start to shutdown
campaign       the leaders and the nodes of a served instance
served         a scenario for that: nodes come and go, and leaders adopt the running jobs

Only the KVS's SQLite file is outside: it is real, and a crash keeps just what is in it.
"""
