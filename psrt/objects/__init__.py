"""Named, immutable tensors and bytes on a job's servers. Needs no torch. docs/objects.md is the reference."""

from psrt.objects._client import Client, Reduced
from psrt.objects._serving import serve

__all__ = ["Client", "Reduced", "serve"]
