"""Pins every name that users or stored data see. Many are Python identifiers, which a refactoring could rename.

A new name is added to public_names.txt by hand. Removing or changing one breaks a released interface.
"""

import json
import re
import sqlite3
import time
from contextlib import closing
from dataclasses import fields
from datetime import date
from pathlib import Path
from urllib.request import urlopen

import lmdb

from milter_nb.cli.commands import milter_nb
from milter_nb.cli.train import milter_nb_train
from milter_nb.config import Settings
from milter_nb.dataset.listing import LABEL_SOURCE_NAMES
from milter_nb.dataset.parsing import PriorVerdict
from milter_nb.message.status_header import AuthenticationResults, Status
from milter_nb.native.cache_files import SHARED_DIRECTORY_VARIABLE
from milter_nb.replication import protocol
from milter_nb.samples import generate_sample_mail
from milter_nb.senders.correspondents import CorrespondentStore
from milter_nb.stats.bursts import SentSpam, update_burst
from milter_nb.stats.daily import KINDS, record_moves
from milter_nb.stats.logins import record_sent_message
from milter_nb.stats.text_sketch import compute_sketch
from milter_nb.store.records import LabelPriority, LabelSource, TombstoneReason
from tests.support.messages import KIM, add_dkim_pass, build_message
from tests.support.waiting import find_free_port

PINNED_NAMES_FILE = Path(__file__).with_name("public_names.txt")


def read_pinned_names(*groups):
    lines = PINNED_NAMES_FILE.read_text().splitlines()
    return {line for line in lines if line.partition(" ")[0] in groups}


def assert_names_are_pinned(**names_by_group):
    actual = {f"{group} {name}" for group, names in names_by_group.items() for name in names}
    assert actual == read_pinned_names(*names_by_group)


def list_key_paths(value, prefix=""):
    """Yield the dotted path of every key in the JSON `value`."""
    if isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from list_key_paths(item, f"{prefix}{key}.")


def list_output_keys(site, *arguments):
    return list_key_paths([*map(json.loads, site.run(*arguments, "--json").stdout.splitlines())])


def test_commands_options_and_settings():
    commands = milter_nb.commands | {"milter-nb-train": milter_nb_train}
    assert_names_are_pinned(
        option=[
            f"{name} {option}"
            for name, command in commands.items()
            for parameter in command.params
            for option in parameter.opts + parameter.secondary_opts
            if option.startswith("-")
        ],
        environment=[SHARED_DIRECTORY_VARIABLE],
        setting=[field.name for field in fields(Settings)],
    )


def test_header_names_and_stored_constants():
    assert_names_are_pinned(
        header=Settings().header_names,
        status_header=Status._fields[:-1] + AuthenticationResults._fields,
        daily_count=[f"{index} {name}" for index, name in enumerate(KINDS)],
        label_source=[f"{int(source)} {name}" for source, name in LABEL_SOURCE_NAMES.items()],
        redis=[value for value in vars(protocol).values() if str(value).startswith("milter-nb:")],
    )
    assert [LabelPriority.INFERRED, LabelPriority.BATCH, LabelPriority.EXPLICIT] == [0, 1, 2]
    assert [*range(7)] == [
        LabelSource.SCAN,
        LabelSource.FOLDER,
        LabelSource.SINGLE_FILE,
        LabelSource.LEGACY_CORRECTION,
        LabelSource.MOVE,
        LabelSource.APPEND,
        LabelSource.REPORT,
    ]
    assert [*range(4)] == [
        TombstoneReason.EVICTED,
        TombstoneReason.FORGOTTEN,
        TombstoneReason.ERASED,
        TombstoneReason.UNDONE,
    ]
    assert [*range(5)] == [
        PriorVerdict.NONE,
        PriorVerdict.OWN_SPAM,
        PriorVerdict.OWN_HAM,
        PriorVerdict.UNLEARNABLE,
        PriorVerdict.FOREIGN_SPAM,
    ]


def test_json_keys_of_commands(trained):
    trained.train("--user", KIM, "--spam", trained.write_file(build_message("eve@example.net")))
    for _ in range(4):
        record_sent_message(trained.settings, KIM, date.today(), True)
    update_burst(trained.settings, KIM, KIM, SentSpam([], compute_sketch(b""), False, False), 1e9)
    record_moves(trained.settings, [(time.time(), True)])
    message = trained.write_file(add_dkim_pass(build_message("bob@example.net")))
    trained.configure(block=["example.net"])
    assert_names_are_pinned(
        status=list_output_keys(trained, "status"),
        score=list_output_keys(trained, "score", message),
        explain=list_output_keys(trained, "explain", message),
        lessons=list_output_keys(trained, "lessons", "--user", KIM),
        report=list_output_keys(trained, "report"),
    )


def test_json_keys_of_evaluate(site):
    spam = [
        b"X-Bogosity: Spam, tests=bogofilter, spamicity=1.0\n" + raw
        for raw in generate_sample_mail(True, 121)
    ]
    ham = [
        b"X-Bogosity: Ham, tests=bogofilter, spamicity=0.0\n" + raw
        for raw in generate_sample_mail(False, 120)
    ]
    ham.append(spam.pop())
    options = (
        "--model",
        "fused",
        "--folds",
        2,
        "--spam",
        site.write_folder(spam),
        "--ham",
        site.write_folder(ham),
    )
    assert_names_are_pinned(evaluate=list_output_keys(site, "evaluate", *options))


def test_on_disk_names_and_metrics(trained):
    trained.train("--user", KIM, "--spam", trained.write_file(build_message("eve@example.net")))
    trained.train("--undo", "--user", KIM, "--since", "2020-01-01")
    record_sent_message(trained.settings, KIM, date.today(), True)
    update_burst(trained.settings, KIM, KIM, SentSpam([], compute_sketch(b""), False, False), 1e9)
    with closing(CorrespondentStore(trained.settings)) as correspondents:
        correspondents.add_records([])
    trained.configure(metrics_listen=f"127.0.0.1:{find_free_port()}")
    with trained.run_milter() as milter:
        milter.tag_message(build_message("eve@example.net"))
        with urlopen(f"http://{trained.settings.metrics_listen}/metrics") as response:
            metrics = re.findall(r"(?m)^milter_nb_\S+", response.read().decode())

    options = {"subdir": False, "readonly": True, "lock": False}
    with (
        lmdb.open(str(trained.db / "table.mdb"), **options) as environment,
        environment.begin() as transaction,
    ):
        model_file = {key.decode(): value for key, value in transaction.cursor()}
    with lmdb.open(str(trained.db / "lessons.mdb"), max_dbs=1, **options) as environment:
        metadata_database = environment.open_db(b"meta", create=False)
        with environment.begin() as transaction:
            sub_databases = [key.decode() for key, _ in transaction.cursor()]
            metadata_keys = [key.decode() for key, _ in transaction.cursor(metadata_database)]
    with closing(sqlite3.connect(trained.db / "live/correspondents.sqlite")) as database:
        query = "SELECT t.name || '.' || c.name FROM sqlite_schema t, pragma_table_info(t.name) c"
        columns = [name for (name,) in database.execute(query)]
    assert_names_are_pinned(
        file=[str(path.relative_to(trained.db)) for path in trained.db.rglob("*")],
        health=list_key_paths(json.loads((trained.db / "health.json").read_text())),
        model_file=model_file,
        summary=list_key_paths(json.loads(model_file["summary"])),
        sub_database=sub_databases,
        metadata=metadata_keys,
        column=columns,
        metric=metrics,
    )
