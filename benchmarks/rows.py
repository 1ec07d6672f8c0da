"""The measurements. Each function is a group of rows that `--rows` can name."""

import gzip
import os
import subprocess
import sys
import time

from benchmarks.bench import (
    Bench,
    build_label_options,
    measure_command,
    measure_trainer,
    run_site_milter,
    show_milter,
)
from benchmarks.mailboxes import (
    LABELS,
    add_message_id,
    build_large_messages,
    multiply_mail,
    write_files,
    write_mbox,
)
from benchmarks.meters import measure_process, print_row
from benchmarks.peer import has_bogofilter, run_bogofilter, train_bogofilter
from benchmarks.signed import measure_signed
from milter_nb.config import MODELS
from milter_nb.milter.client import build_commands
from milter_nb.server.address import request_headers
from tests.support.dovecot import MAIL_USER, needs_dovecot, run_dovecot
from tests.support.site import BIN

_USERS = 20
_RECIPIENT = "postmaster@localhost"  # The one that `build_commands` names.


def measure_training(bench: Bench) -> None:
    for model in MODELS:
        print_row(
            f"train {model}",
            measure_trainer(bench.create_site(), "--model", model, *build_label_options(bench.folders)),
            bench.lessons,
        )


def measure_milter(bench: Bench) -> None:
    for model in MODELS:
        site = bench.copy_trained_site()
        measure_trainer(site, "--model", model)
        show_milter(f"milter {model}, 1 worker, 1 connection", site, bench.traffic)
        show_milter(f"milter {model}, 2 workers, 200 connections", site, bench.traffic, 2, 200)


def measure_bogofilter(bench: Bench) -> None:
    if has_bogofilter():
        site = bench.create_site()
        print_row(
            "bogofilter: train",
            train_bogofilter(site, bench.folders / "spam", bench.folders / "ham"),
            bench.lessons,
        )
        print_row(
            "bogofilter: score in bulk",
            run_bogofilter(site, site.write_folder(bench.traffic), "-T"),
            len(bench.traffic),
        )


def measure_personal(bench: Bench) -> None:
    site = bench.copy_trained_site()
    junked = [
        add_message_id(b"From: news@example.net\n" + raw, f"junk{n}")
        for n, raw in enumerate(bench.traffic[:20])
    ]
    print_row(
        "train one user's 20 lessons",
        measure_trainer(site, "--user", _RECIPIENT, "--spam", site.write_folder(junked)),
    )
    show_milter("milter with per-user sender rules", site, bench.traffic)


def measure_correction(bench: Bench) -> None:
    """The trainer's cost, plus the wait of the next message, for which the milter maps the new table."""
    site = bench.copy_trained_site(spool_trusted_users=[str(os.getuid())])
    first, second = (add_message_id(raw, "corrected") for raw in bench.traffic[:2])
    (site.root / "spool").mkdir()
    (site.root / "spool" / "ready.1.a").write_bytes(f"milter-nb spam {_RECIPIENT}\n".encode() + second)
    with run_site_milter(site) as (address, _):
        request_headers(address, build_commands(first))
        for name, arguments in (
            ("postmaster", ["--spam", site.write_file(first)]),
            ("user", ["--corrections"]),
        ):
            cost, started = measure_trainer(site, *arguments), time.perf_counter()
            request_headers(address, build_commands(first))
            print_row(
                f"a {name}'s correction, until used",
                cost._replace(wall=cost.wall + time.perf_counter() - started),
            )


def measure_nightly(bench: Bench) -> None:
    homes, folders = bench.root / "homes", {"ham": "cur", "spam": ".Junk/cur"}
    mail = multiply_mail(bench.mail, bench.files)
    write_files(mail, lambda label, n: homes / f"user{n % _USERS}" / folders[label] / f"{n}:2,S")
    site = bench.create_site(
        scan_inbox=f"{homes}/{{user}}", scan_junk=f"{homes}/{{user}}/.Junk", scan_ham_days=0
    )
    print_row(f"nightly scan of {_USERS} users, all new", measure_trainer(site), bench.files)
    print_row(f"nightly scan of {_USERS} users, nothing new", measure_trainer(site), bench.files)


def measure_sources(bench: Bench) -> None:
    directory = bench.root / "sources"
    write_files(bench.iter_examples(), lambda label, number: directory / label / "cur" / f"{number}:2,S")
    for label in LABELS:
        for suffix, opener in ((".mbox", open), (".mbox.gz", gzip.open)):
            messages = (raw for given, raw in bench.iter_examples() if given == label)
            write_mbox(messages, opener(directory / f"{label}{suffix}", "wb"))
    for name, arguments in {
        "folders": build_label_options(bench.folders),
        "Maildirs": build_label_options(directory),
        "mboxes": build_label_options(directory, ".mbox"),
        "gzipped mboxes": build_label_options(directory, ".mbox.gz"),
    }.items():
        print_row(f"train from {name}", measure_trainer(bench.create_site(), *arguments), bench.lessons)
    command = bench.create_site().build_command(
        "milter-nb-train", "--spam", directory / "spam.mbox", "--ham", "-"
    )
    print_row(
        "train from an mbox and standard input",
        measure_process(command, directory / "ham.mbox"),
        bench.lessons,
    )


def measure_imap(bench: Bench) -> None:
    if needs_dovecot.args[0]:
        print(f"The IMAP row is left out: it {needs_dovecot.kwargs['reason']}.", file=sys.stderr)
        return
    with run_dovecot() as server:
        write_files(
            bench.iter_examples(), lambda label, n: server.get_maildir("a@b", label) / "cur" / f"{n}:2,S"
        )
        subprocess.run(["chown", "-R", f"{MAIL_USER}:", server.root / "mail"], check=True)
        given = server.build_settings()
        site = bench.create_site(imap_password_file=given.imap_password_file, imap_ca_file=given.imap_ca_file)
        cost = measure_trainer(site, *build_label_options(f"imaps://a%40b@127.0.0.1:{server.imaps_port}"))
        print_row("train from IMAP", cost, bench.lessons)


def measure_commands(bench: Bench) -> None:
    site = bench.copy_trained_site()
    one, mbox, backup = site.write_file(bench.traffic[0]), site.root / "mbox", site.root / "backup"
    for name, command in {
        "--help": [BIN / "milter-nb", "--help"],
        "status": site.build_command("milter-nb", "status"),
        "score one message": site.build_command("milter-nb", "score", one),
        "explain": site.build_command("milter-nb", "explain", one),
    }.items():
        print_row(f"{name} (median of 5)", sorted(measure_process(command) for _ in range(5))[2])
    write_mbox((raw for _, raw in bench.iter_examples()), mbox.open("wb"))
    print_row("score an mbox", measure_command(site, "score", mbox), bench.lessons)
    print_row("backup", measure_command(site, "backup", backup), bench.lessons)
    print_row("restore", measure_command(bench.create_site(), "restore", backup), bench.lessons)


def measure_evaluate(bench: Bench) -> None:
    site = bench.create_site()
    for name, arguments in {
        "evaluate all three models": [],
        "evaluate fused, with a report": ["--model", "fused", "--report", site.root / "report.html"],
    }.items():
        print_row(
            name,
            measure_command(site, "evaluate", *build_label_options(bench.folders), *arguments),
            bench.lessons,
        )


def measure_large(bench: Bench) -> None:
    for kind, raw in build_large_messages().items():
        show_milter(f"milter, 25 MB of {kind}", bench.trained, [raw] * 5)
        print_row(
            f"score, 25 MB of {kind}", measure_command(bench.trained, "score", bench.trained.write_file(raw))
        )


_ALL = (
    measure_training,
    measure_milter,
    measure_bogofilter,
    measure_signed,
    measure_personal,
    measure_correction,
    measure_nightly,
    measure_sources,
    measure_imap,
    measure_commands,
    measure_evaluate,
    measure_large,
)
GROUPS = {group.__name__.removeprefix("measure_"): group for group in _ALL}
