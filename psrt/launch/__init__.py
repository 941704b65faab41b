"""The psrt and bpslaunch commands."""
