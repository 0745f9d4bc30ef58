"""Readers, value parsers and schema inference, shared by imported files and followed logs."""
