"""A server that listens on 127.0.0.1 and advertises 127.0.0.9, as if behind a port forward."""

import sys

from psrt.launch import service
from psrt.transport import addresses

listener = addresses.server_listener
addresses.advertised_address = lambda config, scheduler: "127.0.0.9"
addresses.server_listener = lambda config, advertised: listener(config, "127.0.0.1")
sys.exit(service.main())
