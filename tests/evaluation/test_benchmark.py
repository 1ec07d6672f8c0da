import re
import subprocess
import sys
from pathlib import Path

from milter_nb.samples import generate_sample_mail

SPEED = Path(__file__).parents[2] / "benchmarks" / "speed.py"


def test_speed_benchmark_expands_a_small_corpus_to_the_requested_size(site):
    mail = (
        "--spam",
        site.write_folder(generate_sample_mail(True, 5)),
        "--ham",
        site.write_folder(generate_sample_mail(False, 5)),
    )
    sizes = "--lessons", "300", "--messages", "20"
    result = subprocess.run([sys.executable, SPEED, *mail, *sizes, "--rows", "personal"], capture_output=True)
    assert result.returncode == 0, result.stderr
    assert re.search(rb"\| milter with per-user sender rules +(\| +[\d.,]+ ){7}\|\n", result.stdout)
