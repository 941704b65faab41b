"""A server whose loop stands still once, at its first payload, for longer than a connection lasts."""

import sys
import time

from psrt.launch import service
from psrt.server.state import ServerState

handle = ServerState.handle


def handle_late(self, event):
    if event.payload:
        ServerState.handle = handle
        time.sleep(11)
    return handle(self, event)


ServerState.handle = handle_late
sys.exit(service.main())
