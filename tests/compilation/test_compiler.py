"""The shared kernel cache covers every command, and a missing or unwritable one stops none."""

import os
import shutil
import subprocess

import pytest

from milter_nb.compilation import compiler
from milter_nb.compilation.signatures import SPECIALIZATIONS
from milter_nb.config import MODELS
from milter_nb.doctor.kernels import check_kernel_cache
from milter_nb.errors import CompilationError
from milter_nb.models.base_model import sum_weights
from milter_nb.native import cache_files
from milter_nb.native.numba_cache import get_cache
from milter_nb.samples import generate_sample_mail


def get_file_name(kernel):
    return get_cache(kernel).get_file_name(dict(SPECIALIZATIONS)[kernel])


@pytest.fixture
def shared_directory(tmp_path, monkeypatch):
    """A shared cache of only the listed signatures. The checkout's may hold others."""
    compiler.fill_shared_cache()
    directory = tmp_path / "shared"
    directory.mkdir(0o755)
    for kernel, signature in SPECIALIZATIONS:
        shutil.copy(
            cache_files.get_shared_directory() / get_cache(kernel).get_file_name(signature), directory
        )
    monkeypatch.setenv(cache_files.SHARED_DIRECTORY_VARIABLE, str(directory))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "private"))
    return directory


def test_every_kernel_in_the_source_is_listed(pytestconfig):
    defined = {
        (".".join(path.relative_to(pytestconfig.rootpath).with_suffix("").parts), source.partition("(")[0])
        for path in (pytestconfig.rootpath / "milter_nb").rglob("*.py")
        for source in path.read_text().split("\n@kernel\ndef ")[1:]
    }
    assert defined == {(kernel.__module__, kernel.__name__) for kernel, _ in SPECIALIZATIONS}


def test_no_command_needs_an_unlisted_signature(shared_directory, site):
    listed = {*shared_directory.iterdir()}
    spam, ham = (site.write_folder(generate_sample_mail(is_spam, 160)) for is_spam in (True, False))
    message = spam / "00000.eml"
    site.configure(dkim=True, nameservers=["127.0.0.1:9"])
    site.run("explain", message)
    site.train("--user", "kim", "--spam", spam, "--ham", ham)
    for model in MODELS:
        site.train("--model", model)
        site.run("explain", message)
    for command in ("score", "features"):
        site.run(command, message)
    site.run("evaluate", "--folds", 2, "--spam", spam, "--ham", ham)
    with site.run_milter() as milter:
        milter.tag_message(message.read_bytes())
    assert {*shared_directory.iterdir()} == listed, "add the signature to compilation/signatures.py"


def test_one_miss_compiles_every_missing_kernel_with_progress(shared_directory, trained):
    for kernel in (sum_weights, SPECIALIZATIONS[-2].kernel):
        (shared_directory / get_file_name(kernel)).unlink()
    message = trained.write_file(generate_sample_mail(True, 1)[0])
    assert trained.run("score", message).stderr.endswith("Compiled 2 of 2.\n")
    assert compiler.list_missing_kernels([shared_directory]) == []
    assert trained.run("score", message).stderr == ""


@pytest.mark.parametrize("obstacle", ["no directory", "no lock file"])
def test_the_milter_scores_if_no_kernel_can_be_saved(shared_directory, trained, obstacle):
    path = shared_directory / get_file_name(sum_weights)
    path.unlink()
    (shared_directory / "lock").mkdir()
    if obstacle == "no directory":  # The complete kernels stay readable in the private directory.
        (trained.root.parent / "private").mkdir()
        shared_directory.rename(trained.root.parent / "private/kernels")
        shared_directory.touch()
    with trained.run_milter() as milter:
        assert milter.tag_message(generate_sample_mail(True, 1)[0])["X-Spam-Flag"] == "YES"
    assert milter.read_log().count("cannot compile the kernels") == 1


def test_doctor_reports_a_corrupt_kernel_until_setup_has_compiled_it(shared_directory):
    sum_weights.compile(dict(SPECIALIZATIONS)[sum_weights])  # Being loaded must not prevent the repair.
    (shared_directory / get_file_name(sum_weights)).write_bytes(b"stale")
    [finding] = check_kernel_cache()
    assert (finding.level, f"lacks 1 of {len(SPECIALIZATIONS)} " in finding.text) == ("warning", True)
    compiler.fill_shared_cache()
    assert [finding.level for finding in check_kernel_cache()] == ["ok"]


def test_doctor_reports_a_cache_for_another_cpu_and_compiles_nothing(shared_directory, site):
    listed = {*shared_directory.iterdir()}
    command = site.build_command("milter-nb", "doctor", "--listen", f"unix:{site.root}/milter.sock")
    result = subprocess.run(
        command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True
    )
    assert f"lacks {len(SPECIALIZATIONS)} of" in " ".join(result.stdout.split())
    assert {*shared_directory.iterdir()} == listed


def test_a_shared_directory_that_others_can_write_is_refused(shared_directory):
    shared_directory.chmod(0o777)
    with pytest.raises(CompilationError, match="by no other user"):
        compiler.fill_shared_cache()


@pytest.mark.parametrize(("available_megabytes", "expected"), [(0, 1), (400, 1), (700, 2), (16_000, 8)])
def test_memory_limits_the_process_count(monkeypatch, available_megabytes, expected):
    monkeypatch.setattr(compiler, "count_usable_cores", lambda: 8)
    monkeypatch.setattr(compiler, "read_available_bytes", lambda: available_megabytes << 20)
    assert compiler.count_processes(20) == expected
