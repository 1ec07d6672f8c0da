"""Classifies folder and file names.

Junk, Trash, Drafts and Sent are recognized by Dovecot's special-use attributes (RFC 6154), by the settings,
and by their common names. Mail programs' metadata files and dbox directories are recognized by name.
"""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.errors import ConfigError
from milter_nb.host.dovecot import Doveconf, read_doveconf

# The trainer's systemd units cannot read Dovecot's configuration, which contains passwords, so `setup`
# records the special-use attributes in this file.
SPECIAL_USE_FILE = Path("/usr/local/share/milter-nb/special-folders")
_UNSURE_KEY = "unsure"  # `setup --unsure` files unlabeled mail there. It has no special-use attribute.
_COMMON_NAMES = {
    "\\junk": """
        junk, junk mail, junk email, junk e-mail, spam, spams, bulk, bulk mail, spamverdacht, unerwünscht,
        courrier indésirable, indésirables, éléments indésirables, pourriel, pourriels, correo no deseado,
        no deseado, correo basura, correu brossa, brossa, posta indesiderata, indesiderata,
        lixo eletrônico, lixo eletrónico, e-mail de lixo, ongewenst, ongewenste e-mail,
        ongewenste berichten, skräppost, skräp, søppelpost, uønsket, uønsket post, uønsket mail,
        uønsket e-post, roskaposti, ruslpóstur, rämpspost, wiadomości-śmieci, niechciane,
        nevyžádaná pošta, nevyžádaná, nevyžiadaná pošta, levélszemét, neželena pošta, neželjena pošta,
        mesaje nedorite, e-mail nedorit, mēstules, šlamštas, brukalas, gereksiz, gereksiz e-posta,
        istenmeyen, önemsiz, ανεπιθύμητα, ανεπιθύμητη αλληλογραφία, спам, нежелательная почта,
        небажана пошта, нежелана поща, דואר זבל, ספאם, البريد العشوائي, غير هام, البريد غير الهام,
        هرزنامه, स्पैम, จดหมายขยะ, อีเมลขยะ, thư rác, email sampah, 迷惑メール, 垃圾邮件, 垃圾郵件, 스팸,
        스팸함, 스팸 메일함, 정크 메일""",
    "\\trash": """
        trash, bin, wastebasket, recycle bin, deleted, deleted items, deleted messages, papierkorb,
        gelöscht, gelöschte elemente, gelöschte objekte, corbeille, éléments supprimés, papelera,
        elementos eliminados, eliminados, paperera, zakarrontzia, cestino, posta eliminata, lixeira, lixo,
        reciclagem, itens excluídos, itens eliminados, prullenbak, prullenmand, verwijderde items, asblik,
        papperskorg, papperskorgen, borttaget, borttagna objekt, papirkurv, slettet post,
        slettede elementer, roskakori, poistetut, rusl, prügikast, kosz, elementy usunięte, koš, kôš,
        odstraněná pošta, odstránené položky, kuka, lomtár, törölt elemek, smeti, smeće, otpad,
        coș de gunoi, coş de gunoi, gunoi, elemente șterse, miskaste, šiukšlinė, çöp, çöp kutusu,
        silinmiş öğeler, κάδος, κάδος απορριμμάτων, απορρίμματα, διαγραμμένα, корзина, удаленные,
        удалённые, кошик, видалені, кошче, смеће, אשפה, פריטים שנמחקו, المهملات, سلة المهملات, المحذوفات,
        العناصر المحذوفة, سطل زباله, ट्रैश, ถังขยะ, thùng rác, sampah, tong sampah, ごみ箱, ゴミ箱,
        削除済みアイテム, 已删除, 已删除邮件, 已刪除, 刪除的郵件, 垃圾箱, 垃圾桶, 废纸篓, 回收站, 휴지통,
        지운 편지함""",
    "\\drafts": """
        draft, drafts, templates, outbox, unsent messages, entwürfe, brouillons, borradores, bozze,
        rascunhos, concepten, utkast, kladder, luonnokset, szkice, kopie robocze, wersje robocze,
        koncepty, piszkozatok, ciorne, taslaklar, πρόχειρα, черновики, чернетки, טיוטות, المسودات, 下書き,
        草稿, 草稿箱, 임시 보관함""",
    "\\sent": """
        sent, sent items, sent messages, sent mail, gesendet, gesendete elemente, gesendete objekte,
        envoyés, éléments envoyés, messages envoyés, enviados, elementos enviados, posta inviata, inviata,
        enviadas, itens enviados, verzonden, verzonden items, skickat, sendt, sendt post, lähetetyt,
        wysłane, elementy wysłane, odeslané, odeslaná pošta, elküldött, elküldött elemek, trimise,
        gönderilmiş öğeler, gönderilenler, απεσταλμένα, отправленные, надіслані, נשלח, المرسلة, 送信済み,
        送信済みアイテム, 送信済みトレイ, 已发送, 已发送邮件, 寄件備份, 보낸 편지함""",
}
_FOLDER_SUFFIX = re.compile(r"(?:\.(?:mbox|mbx|sbd))?(?:\.(?:gz|bz2|xz|zst))?$")
_UTF7_RUN = re.compile(r"&([A-Za-z0-9+,]+)-")
_METADATA_FILE = re.compile(
    r"\..*|[,#]\d+|.*~"  # Hidden files, mail that MH has deleted, and editors' backups.
    r"|(?:dovecot[-.]|cyrus\.|courier(?:imap|pop)).*(?<!\.eml)(?<!\.mbox)|maildirfolder|maildirsize|subscriptions"
    r"|.*\.(?:msf|lock|plist|sieve|svbin|cmeta|ev-summary(?:-meta)?|ibex\.index(?:\.data)?)"
    r"|msgFilterRules\.dat|popstate\.dat|(?:filter|junk)log\.html|table_of_contents|Thumbs\.db|desktop\.ini",
    re.DOTALL,
)


def list_special_use_folders(doveconf: Doveconf) -> list[tuple[str, str]]:
    """Return (attribute, folder name) for each Junk, Trash, Drafts and Sent mailbox in `doveconf`."""
    return sorted(
        (attribute, mailbox.name)
        for mailbox in doveconf.iter_special_mailboxes()
        for attribute in mailbox.special_uses
        if attribute in _COMMON_NAMES
    )


class SpecialFolders:
    """Recognizes special-use folders by file or directory name. `settings` can name additional ones."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def is_not_ham(self, name: str) -> bool:
        """Return whether `name` is, or is a subfolder of, Junk, Unsure, Trash, Drafts or Sent."""
        return any(
            key in self._attribute_by_key or key == _UNSURE_KEY
            for key in map(_normalize_name, _split_hierarchy(name))
        )

    def is_trash_drafts_or_sent(self, name: str) -> bool:
        return any(
            self._attribute_by_key.get(_normalize_name(level), "\\junk") != "\\junk"
            for level in _split_hierarchy(name)
        )

    @cached_property
    def _attribute_by_key(self) -> dict[str, str]:
        attributes = {
            _normalize_name(name): attribute
            for attribute, names in _COMMON_NAMES.items()
            for name in names.split(",")
        }
        # Hierarchy separators differ between IMAP and disk, so match only the last name component.
        attributes |= {
            _normalize_name(re.split("[./]", name)[-1]): attribute
            for attribute, name in self._read_attributes()
        }
        return {
            key: attribute for key, attribute in attributes.items() if key not in ("", "inbox", "maildir")
        }

    def _read_attributes(self) -> Iterator[tuple[str, str]]:
        """Yield (attribute, folder name) from the recorded file, Dovecot's configuration and the settings."""
        with suppress(OSError):
            for line in SPECIAL_USE_FILE.read_text(encoding="utf-8", errors="replace").splitlines():
                yield line.partition(" ")[::2]
        with suppress(ConfigError, OSError):
            if doveconf := read_doveconf():
                yield from list_special_use_folders(doveconf)
        settings = self._settings
        for attribute, patterns in (("\\junk", settings.scan_junk), ("\\sent", settings.scan_sent)):
            for pattern in map(Path, patterns):
                if pattern.parent in map(Path, settings.scan_inbox):
                    yield attribute, _split_hierarchy(pattern.name)[-1]
        yield "\\junk", settings.junk_folder or ""


def _normalize_name(name: str) -> str:
    """Normalize `name` for comparison. U+0307 is removed because Turkish İ case-folds to i plus U+0307."""
    return re.sub(r"[\s_\u0307-]", "", _fold_case(name))


def is_metadata_file(name: str) -> bool:
    """Return whether `name` is a hidden file, a backup or a mail program's metadata file."""
    return bool(_METADATA_FILE.fullmatch(name))


def is_dbox_directory(path: str, child_names: Collection[str]) -> bool:
    """Whether `path` is the root or a mailbox of an mdbox or sdbox. In an mdbox, a mailbox holds no mail."""
    if "dbox-Mails" in (os.path.basename(path.rstrip("/")), *child_names):
        return True
    return "mailboxes" in child_names and any(name.startswith("dovecot-uidvalidity") for name in child_names)


def _split_hierarchy(name: str) -> list[str]:
    """Return the case-folded folder names in `name`, which in Maildir++ is a path like `.INBOX.Junk`."""
    name = _fold_case(_UTF7_RUN.sub(_decode_utf7_run, name))
    if name.startswith((".", "inbox.", "[gmail].", "[google mail].")):
        return name.split(".")
    return [_FOLDER_SUFFIX.sub("", name)]


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _decode_utf7_run(match: re.Match[str]) -> str:
    """Decode `match`, one run of the modified UTF-7 in which Dovecot stores folder names."""
    return f"+{match[1].replace(',', '/')}-".encode().decode("utf-7", "replace")
