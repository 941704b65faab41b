"""BytePS's import names for psrt. psrt's launchers put the folder above on their workers' PYTHONPATH."""
