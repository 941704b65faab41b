"""This process's session: joining and leaving a job, and tensors as the engine sees them."""
