"""The exchange of gradients in every backward pass."""
