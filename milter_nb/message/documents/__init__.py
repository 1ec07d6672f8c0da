"""Reads the text and links of attached PDF, Office Open XML and OpenDocument files.

`collector` finds them, `client` sends them to the process that runs `service`, and `annotations` adds the
result to the excerpt. Only that process imports `pdf` and `office`, and it must not import Numba.
"""
