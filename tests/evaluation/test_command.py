"""`milter-nb evaluate`, as a user runs it."""

import json
import re

import pytest

from milter_nb.config import MODELS
from milter_nb.message.reader import GTUBE
from milter_nb.samples import generate_sample_mail
from tests.support.mailboxes import make_maildir

SPAM, HAM = generate_sample_mail(True, 40), generate_sample_mail(False, 40)


def run_evaluate(site, spam, ham, *arguments, **options):
    return site.run(
        "evaluate", "--spam", site.write_folder(spam), "--ham", site.write_folder(ham), *arguments, **options
    )


def evaluate_as_json(site, spam, ham, *arguments):
    return json.loads(run_evaluate(site, spam, ham, "--json", *arguments).stdout)


def add_received_date(messages, day):
    return [b"Received: by mx.example.org; %d Jun 2025 10:00:00 +0000\n%s" % (day, raw) for raw in messages]


def test_every_model_is_measured_and_the_database_is_unchanged(trained):
    def snapshot_database():
        return {
            file: (file.stat().st_mtime_ns, file.read_bytes())
            for file in trained.db.rglob("*")
            if file.is_file()
        }

    before = snapshot_database()
    output = run_evaluate(trained, SPAM[:10], HAM[:10], "--folds", 2).stdout
    for model in MODELS:
        assert re.search(rf"{model}( +[\d.]+% \([\d.]+-[\d.]+\)){{3}}\n", output)
        assert re.search(rf"{model} +[\d.]+ +[\d.]+\n", output)
    assert "min_lessons was lowered to 5 " in " ".join(output.split())
    assert snapshot_database() == before


def test_the_replay_agrees_with_train_and_score_under_the_same_settings(site):
    """The mislabeled message arrives just as min_lessons is reached, so its training set is known."""
    site.configure(min_lessons=20, max_terms=300, phrases=["click here"], spam_threshold=0.9)
    [misfiled] = add_received_date(generate_sample_mail(True, 1, seed=1), 2)
    spam, ham = (
        add_received_date(SPAM[:20], 1) + add_received_date(SPAM[20:], 3),
        add_received_date(HAM[:20], 1) + add_received_date(HAM[20:], 3),
    )
    results = evaluate_as_json(site, spam, [*ham, misfiled], "--model", "multinomial")
    assert not site.db.exists()
    site.train(
        "--model", "multinomial", "--spam", site.write_folder(spam[:20]), "--ham", site.write_folder(ham[:20])
    )
    [expected] = site.score_paths(site.write_file(misfiled))
    mislabeled = results["mislabelled"][0]
    assert (mislabeled["label"], mislabeled["score"]) == ("ham", expected["score"])
    assert mislabeled["source"].endswith("00040.eml")
    assert f"Subject: {mislabeled['subject']}\n".encode() in misfiled
    assert (results["min_lessons_lowered"], results["spam_threshold"]) == (False, 0.9)
    assert results["models"]["multinomial"]["ham_flagged"]["of"] == 21


@pytest.mark.parametrize("max_lessons", [50_000, 90])
def test_with_no_paths_it_replays_what_the_nightly_training_learns(site, max_lessons):
    """Scores match exactly with owners, label priorities, duplicates, unconfirmed mail and max_lessons."""
    mail, ham = site.root / "mail", generate_sample_mail(False, 200)
    site.configure(scan_inbox=[f"{mail}/{{user}}"], scan_junk=[f"{mail}/{{user}}/.Junk"], scan_ham_days=0)
    site.configure(max_lessons=max_lessons, **{"min_lessons": 20} if max_lessons < 100 else {})

    def store_messages(folder, name, messages, day):
        arrivals = (
            b"Received: by mx.example.org; %d Jun 2025 10:%02d:%02d +0000\n" % (day, *divmod(n, 60))
            for n in range(len(messages))
        )
        make_maildir(
            mail / folder, {name % (day * 1000 + n): item + messages[n] for n, item in enumerate(arrivals)}
        )

    read, unread = "cur/%d:2,S", "new/%d"
    store_messages("ann", read, ham[:95], 1)
    store_messages("bob", read, ham[:5], 2)
    store_messages("bob", unread, generate_sample_mail(True, 4, seed=2), 3)
    store_messages(
        "bob/.Junk", unread, [b"X-Spam-Flag: YES\n" + raw for raw in generate_sample_mail(True, 6, seed=3)], 3
    )
    store_messages("cy", read, ham[100:190], 4)
    store_messages("ann/.Junk", read, SPAM[:20], 5)
    site.train()
    [misfiled] = add_received_date(generate_sample_mail(True, 1, seed=1), 6)
    [expected] = site.score_paths(site.write_file(misfiled))
    make_maildir(mail / "ann", {read % 6: misfiled})
    store_messages("ann/.Junk", read, SPAM[20:], 7)
    store_messages("ann", read, ham[190:], 8)

    results = json.loads(site.run("evaluate", "--json", "--model", "fused").stdout)
    assert (results["unconfirmed"], results["duplicates"], results["min_lessons_lowered"]) == (10, 5, False)
    assert [item["score"] for item in results["mislabelled"] if item["label"] == "ham"][:1] == [
        expected["score"]
    ]


def test_several_paths_after_one_option_and_since(site):
    spam = [
        site.write_folder(add_received_date(SPAM[:15], 1)),
        site.write_folder(add_received_date(SPAM[15:], 9)),
    ]
    ham = sorted(site.write_folder(add_received_date(HAM[:20], 1) + add_received_date(HAM[20:], 9)).iterdir())
    command = "evaluate", "--json", "--spam", *spam, "--folds", 2, "--ham", *ham, "--model", "multinomial"
    for since, counts in ([], (40, 40)), (["--since", "2025-06-05"], (25, 20)):
        results = json.loads(site.run(*command, *since).stdout)
        assert (results["spam"], results["ham"]) == counts


def test_unread_mail_is_learned_only_if_confirmed_mail_is_insufficient(site):
    junk = make_maildir(
        site.root / "junk", {f"new/{n}": b"X-Spam-Flag: YES\n" + raw for n, raw in enumerate(SPAM)}
    )
    output = site.run(
        "evaluate", "--spam", junk, "--ham", site.write_folder(HAM), "--folds", 2, "--model", "multinomial"
    )
    assert "The trainer would not do so." in " ".join(output.stdout.split())


def test_suggested_threshold_gives_the_reported_error_rates(site):
    mail = SPAM, HAM + generate_sample_mail(True, 3, seed=1), "--model", "fused", "--folds", 3
    threshold = evaluate_as_json(site, *mail, "--false-positives", 5)["models"]["fused"]["at_wanted_rate"]
    assert 0 < threshold["mistakes"]["ham_flagged"]["rate"] <= 0.05
    site.configure(spam_threshold=threshold["spam_threshold"])
    metrics = evaluate_as_json(site, *mail)["models"]["fused"]
    assert {name: metrics[name] for name in threshold["mistakes"]} == threshold["mistakes"]


def test_duplicates_label_conflicts_gtube_and_file_order_change_no_metric(site):
    [disputed] = generate_sample_mail(True, 1, seed=1)
    duplicate = b"Delivered-To: ann@example.org\n" + SPAM[0]
    arguments = "--model", "fused", "--folds", 3
    spam, ham = [*SPAM[::-1], duplicate, disputed, b"Subject: test\n\n" + GTUBE], [disputed, *HAM[::-1]]
    process = run_evaluate(site, spam, ham, "--json", *arguments)
    results = json.loads(process.stdout)
    assert (results["spam"], results["ham"], results["duplicates"], results["gtube"]) == (40, 40, 1, 1)
    assert f"{results['disputed'][0]}: given as both spam and ham" in process.stderr
    assert results["models"] == evaluate_as_json(site, SPAM, HAM, *arguments)["models"]


def test_another_filter_is_compared_and_its_headers_are_not_features(site):
    def add_spam_flags(messages, flagged):
        return [
            b"X-Spam-Flag: %s\n%s" % (b"YES" if n < flagged else b"NO", raw) for n, raw in enumerate(messages)
        ]

    arguments = "--model", "fused", "--folds", 2
    output = run_evaluate(site, add_spam_flags(SPAM, 30), add_spam_flags(HAM, 2), *arguments).stdout
    comparison = re.search(r"Beside SpamAssassin, on the same 40 spam and 40 ham\n(.+\n)+\n", output)[0]
    assert re.search(r"SpamAssassin +2 = 5.00% .* 10 = 25.0% .*\n +fused +\d", comparison)
    assert (
        output.split("Likeliest")[0].replace(comparison, "")
        in run_evaluate(site, SPAM, HAM, *arguments).stdout
    )


def test_undated_mail_needs_folds(site):
    spam, ham = ([raw[raw.index(b"MIME-Version") :] for raw in mail] for mail in (SPAM, HAM))
    assert "--folds" in run_evaluate(site, spam, ham, status=1).stderr
    assert evaluate_as_json(site, spam, ham, "--folds", 2, "--model", "fused")["rounds"] == 2


@pytest.mark.parametrize(
    ("arguments", "status", "expected_error"),
    [
        (["--folds", "1"], 2, "--folds"),
        (["--false-positives", "nan"], 2, "percentage"),
        (["--report", __file__], 2, ".html"),
        (["--report", "absent/report.html"], 1, "absent is missing"),
        ([], 1, "at least 10 of each"),
    ],
)
def test_bad_requests_are_explained(site, arguments, status, expected_error):
    assert expected_error in run_evaluate(site, SPAM[:2], HAM[:2], *arguments, status=status).stderr


def test_the_mail_falls_back_on_the_configuration(site):
    assert "--spam and --ham" in site.run("evaluate", status=2).stderr
    site.configure(spam=[site.write_folder(SPAM[:3])], ham=[site.write_folder(HAM[:2])])
    assert "3 distinct spam and 2 ham" in site.run("evaluate", status=1).stderr
