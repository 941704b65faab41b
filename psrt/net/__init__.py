"""Messages, sockets and the same-host channel."""
