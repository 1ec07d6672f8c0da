# Runs when a user moves, copies or uploads a message. Only a move to INBOX from a folder that milter-nb
# files mail into is learned as ham.
require ["copy", "environment", "ihave", "imapsieve", "variables", "vnd.dovecot.imapsieve", "vnd.dovecot.pipe"];

if not environment :is "imap.mailbox" "INBOX" {
  stop;
}
if environment :matches "imap.user" "*" { set "user" "${1}"; }

# An upload (IMAP APPEND) has no source folder. The trainer determines whether the message was in Junk.
if environment :is "imap.cause" "APPEND" {
  pipe :copy "spool-correction" ["ham-append", "${user}"];
  stop;
}

if environment :matches "vnd.dovecot.mailbox-from" "*" { set "from" "${1}"; }
set "junk" "Junk";
if ihave "special-use" {
  if specialuse_exists "${from}" "\\Junk" { set "junk" "${from}"; }
}
#unsure#if string :is "${from}" "Unsure" { set "junk" "${from}"; }
if string :is "${from}" "${junk}" {
  pipe :copy "spool-correction" ["ham", "${user}"];
}
