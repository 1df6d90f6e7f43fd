"""One small adapter per engine, and the child process that runs it."""
