"""Bogofilter with its defaults, in bulk mode: one process for all the mail, and no protocol to speak."""

import os
import shutil
import sys
from pathlib import Path

from benchmarks.meters import Cost, measure_process
from tests.support.site import Site


def has_bogofilter() -> bool:
    if not (path := shutil.which("bogofilter")):
        print("bogofilter is not installed, so the rows that need it are left out.", file=sys.stderr)
    return bool(path)


def run_bogofilter(site: Site, folder: Path, option: str) -> Cost:
    listing = site.root / "listing"
    listing.write_text("".join(f"{file.path}\n" for file in os.scandir(folder)))
    return measure_process(
        ["bogofilter", "-C", "-d", site.root, "-b", option], listing, accepted_statuses=(0, 1, 2)
    )


def train_bogofilter(site: Site, spam: Path, ham: Path) -> Cost:
    first, second = run_bogofilter(site, spam, "-s"), run_bogofilter(site, ham, "-n")
    return Cost(first.cpu + second.cpu, first.wall + second.wall, max(first.memory, second.memory))
