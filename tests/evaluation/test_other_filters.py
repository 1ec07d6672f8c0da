import numpy as np
import pytest

from milter_nb.evaluation.other_filters import FilterVerdict, compare_filters, parse_filter_verdicts

RECEIVED = (
    "Received: from a.example (a.example [192.0.2.7])\n\tby mx.example.org (Postfix) with ESMTP id 4F2A1\n"
)
REINJECTED = "Received: by mx.example.org (Postfix, from userid 5001)\n\tid 77B10\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("headers", "verdicts"),
    [
        ("X-Spam-Flag: YES", {"SpamAssassin": True}),
        ("x-spam-status:\n\tNo, score=-1.9 tests=BAYES_00", {"SpamAssassin": False}),
        ("X-Spam-Status: Yes, score=9\nX-Spam-Status: No, score=0", {"SpamAssassin": True}),
        ("X-Spam-Flag: YES\nX-Spam-Status: Yes, verdict=spam", {}),
        ("X-NB-Status: Yes, verdict=spam\nX-Spam-Flag: NO", {"SpamAssassin": False}),
        ("X-Spam: Yes", {"rspamd": True}),
        ("X-Spam: nothing known", {}),
        ("X-Spamd-Result: default: True [16.0 / 15.0];\n\tBAYES_SPAM(5.1)", {"rspamd": True}),
        ("X-Spamd-Result: default: False [7.0 / 15.0]\nX-Rspamd-Action: add header", {"rspamd": True}),
        ("X-Rspamd-Action: no action", {"rspamd": False}),
        ("X-Bogosity: Unsure, spamicity=0.5\nX-DSPAM-Result: Spam", {"bogofilter": False, "DSPAM": True}),
        (
            "X-Bogosity: Spam, tests=bogofilter\nX-DSPAM-Result: Innocent",
            {"bogofilter": True, "DSPAM": False},
        ),
        ("X-CRM114-Status: SPAM  ( pR: -20.1 )", {"CRM114": True}),
        ("X-CRM114-Status: Good  ( pR: 20.1 )", {"CRM114": False}),
        ("To: ann@example.org\n\nX-Spam-Flag: YES", {}),
    ],
)
def test_verdicts_are_read_from_the_header(headers, verdicts, line_end):
    raw = f"{headers}\nSubject: a\n\nb\n".replace("\n", line_end).encode()
    assert {name: verdict.flagged for name, verdict in parse_filter_verdicts(raw).items()} == verdicts


@pytest.mark.parametrize(
    ("header", "is_local"),
    [
        (f"X-Spam-Flag: NO\n{RECEIVED}Subject: a", [True]),
        (f"{REINJECTED}X-Spam-Flag: NO\n{RECEIVED}Subject: a", [True]),
        (f"{RECEIVED}X-Spam-Flag: NO\nSubject: a", []),
        (
            f"{RECEIVED}X-Spam-Checker-Version: SpamAssassin 4 on list.example\nX-Spam-Flag: NO\nSubject: a",
            [],
        ),
        (
            f"{RECEIVED}X-Spam-Checker-Version: SpamAssassin 4 on\n mx.example.org\nX-Spam-Flag: NO\nSubject: a",
            [True],
        ),
        (f"{RECEIVED}Subject: a\nX-Spam: Yes\nX-Rspamd-Queue-Id: 4F2A1", [True]),
        (f"{RECEIVED}Subject: a\nX-Spam: Yes\nX-Rspamd-Queue-Id: 99999", [False]),
    ],
)
def test_local_verdicts_are_distinguished_from_remote_ones(header, is_local):
    assert [
        verdict.is_local for verdict in parse_filter_verdicts(f"{header}\n\nb\n".encode()).values()
    ] == is_local


@pytest.mark.parametrize(
    ("clients", "flags_spam", "marked_every", "is_compared"),
    [(9, True, 1, True), (1, True, 1, False), (9, False, 1, False), (9, True, 3, False)],
    ids=["a milter here", "one upstream relay", "only what others passed", "a part of the mail"],
)
def test_trailing_verdict_headers_are_compared_only_if_plausibly_local(
    clients, flags_spam, marked_every, is_compared
):
    is_spam = np.arange(60) % 2 == 0
    verdicts = [
        {}
        if n % marked_every
        else {"rspamd": FilterVerdict(flags_spam and n % 2 == 0, False, str(n % clients))}
        for n in range(60)
    ]
    assert bool(compare_filters(verdicts, is_spam, {"fused": is_spam})) == is_compared


def get_error_counts(error_rates):
    return [(rate.messages, rate.of) for rate in error_rates]


def test_only_messages_with_a_verdict_are_compared_and_rare_filters_are_ignored():
    verdicts = (
        [{"DSPAM": FilterVerdict(True)}] * 2
        + [{"rspamd": FilterVerdict(True)}] * 8
        + [{"rspamd": FilterVerdict(False)}] * 8
        + [{}] * 2
    )
    [comparison] = compare_filters(verdicts, np.arange(20) < 11, {"fused": np.arange(20) % 19 == 0})
    assert (comparison.name, comparison.marks_only_spam) == ("rspamd", False)
    assert get_error_counts(comparison.theirs) == [(0, 7), (1, 9)]
    assert get_error_counts(comparison.ours["fused"]) == [(0, 7), (9, 9)]


def test_missing_verdict_counts_as_ham_for_a_filter_that_tags_only_spam():
    verdicts = [{}] * 3 + [{"rspamd": FilterVerdict(True)}, {}, {}] * 10
    is_spam = np.arange(33) % 3 < 2
    [comparison] = compare_filters(verdicts, is_spam, {"fused": is_spam})
    assert comparison.marks_only_spam
    assert get_error_counts(comparison.theirs) == [(0, 9), (9, 19)]
