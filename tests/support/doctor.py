"""Reads what `milter-nb doctor` printed."""

import re


def split_findings(report):
    """Each finding on one line, with its cure."""
    return [" ".join(each.split()) for each in re.split(r"\n(?=\S)", report)[:-1]]


def list_problems(report):
    return [each for each in split_findings(report) if not each.startswith("ok ")]
