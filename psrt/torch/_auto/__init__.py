"""compression="auto": measuring a job and planning for it."""
