"""One change to torch in each file. Each is installed when it is first needed; docs/api.md lists them."""
