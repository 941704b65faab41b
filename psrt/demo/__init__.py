"""What `psrt demo` trains. The benchmarks and tests train it too."""
