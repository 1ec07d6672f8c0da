from milter_nb.senders.reputation import PERSONAL_RULES_KEY, SenderReputation
from tests.support.messages import KIM, add_delivery_headers, build_message


def test_the_marker_key_is_published_only_with_a_personal_rule(training_site):
    def load_reputation():
        reputation = SenderReputation(training_site.db)
        reputation.refresh()
        return reputation

    shared, personal = (
        training_site.write_file(
            add_delivery_headers(build_message(f"news@{name}", spam=False), dkim=f"aligned:{name}")
        )
        for name in ("bank.example", "shop.example")
    )
    training_site.run_training(ham=[shared])
    assert any(load_reputation()._keys)
    assert PERSONAL_RULES_KEY not in load_reputation()
    training_site.run_training(ham=[personal], user=KIM)
    assert PERSONAL_RULES_KEY in load_reputation()
    training_site.run_training(forget=[personal], user=KIM)
    assert PERSONAL_RULES_KEY not in load_reputation()
