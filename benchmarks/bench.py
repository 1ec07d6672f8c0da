"""What the rows share: the mail in each form and a trained site, each made when first needed."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.mailboxes import LabeledMessage, multiply_mail, write_files
from benchmarks.meters import Cost, measure_milter_cost, measure_process, print_row
from milter_nb.server.launch import run_private_milter
from tests.support.site import Site


class Bench:
    def __init__(
        self, root: Path, mail: Sequence[LabeledMessage], lessons: int, files: int, messages: int
    ) -> None:
        self.root, self.mail, self.lessons, self.files = root, mail, lessons, files
        self.traffic = [raw for _, raw in multiply_mail(mail, messages)]

    def iter_examples(self) -> Iterator[LabeledMessage]:
        return multiply_mail(self.mail, self.lessons)

    @cached_property
    def folders(self) -> Path:
        write_files(self.iter_examples(), lambda label, number: self.root / "folders" / label / str(number))
        return self.root / "folders"

    @cached_property
    def trained(self) -> Site:
        site = self.create_site()
        measure_trainer(site, *build_label_options(self.folders))
        return site

    def create_site(self, **settings: object) -> Site:
        return Site(mkdtemp(dir=self.root), **settings)

    def copy_trained_site(self, **settings: object) -> Site:
        site = self.create_site(**settings)
        shutil.copytree(self.trained.db, site.db)
        return site


def build_label_options(prefix: Path | str, suffix: str = "") -> list[str]:
    return ["--spam", f"{prefix}/spam{suffix}", "--ham", f"{prefix}/ham{suffix}"]


def measure_trainer(site: Site, *arguments: object) -> Cost:
    return measure_process(site.build_command("milter-nb-train", *arguments))


def measure_command(site: Site, *arguments: object) -> Cost:
    return measure_process(site.build_command("milter-nb", *arguments))


@contextmanager
def run_site_milter(site: Site, workers: int = 1) -> Iterator[tuple[str, int]]:
    with run_private_milter(site.root, "--config", str(site.config), "--workers", str(workers)) as milter:
        yield milter


def show_milter(
    name: str, site: Site, messages: Sequence[bytes], workers: int = 1, connections: int = 1
) -> None:
    with run_site_milter(site, workers) as milter:
        print_row(name, measure_milter_cost(*milter, messages, connections), len(messages))
