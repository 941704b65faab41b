"""Codecs on plain buffers."""
