"""Extracts the visible text and the links of HTML, with enough CSS to decide visibility."""
