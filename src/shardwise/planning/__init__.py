"""Choices made before any rank communicates. Nothing here needs a process group or real weights."""
