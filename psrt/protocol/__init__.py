"""What is said: typed control and object messages, their versions, and agreement between ranks."""
