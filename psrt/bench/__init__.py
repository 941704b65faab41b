"""What `psrt bench` measures. The benchmarks use it too."""
