"""How it travels: sockets, addresses, authentication and shared memory."""
