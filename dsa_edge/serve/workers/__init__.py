"""Worker processes, for work whose cost a client controls. Unlike a thread, one can be killed, and may crash."""
